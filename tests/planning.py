"""Plans of runs on small chat logs, for tests that need no training."""

import json

from raydialog.api import plan_run

CHAT_COUNT = 400


def write_chats(path, has_references=True):
    """Write `CHAT_COUNT` conversations of one exchange, each with a distinct prompt."""
    with path.open("w") as file:
        for index in range(CHAT_COUNT):
            prompt = " ".join(f"w{digit}" for digit in f"{index:03}")
            messages = [{"role": "user", "content": prompt}]
            if has_references:
                messages.append({"role": "assistant", "content": f"w{index % 7} w1"})
            print(json.dumps({"messages" if has_references else "prompt": messages}), file=file)
    return path


def get_plan(config, overrides=(), out="out"):
    """Return the JSON that `raydialog tune --dry-run --json` prints."""
    return json.loads(plan_run(config, overrides, out, search=True).format_json())


def pick_values(settings, *keys):
    return [settings[key] for key in keys]
