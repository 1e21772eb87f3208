"""Commands that fit a reward to ratings or preferences, and score with it."""

import json
import logging
import math
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from raydialog.cli.sweeps import Json
from raydialog.terminal import printable, text_table

if TYPE_CHECKING:
    from raydialog.rewards.feedback.agreement import Agreement, HeldOut

log = logging.getLogger(__name__)
adem_app = typer.Typer(help="Fit and use ADEM, a reward learnt from ratings.", no_args_is_help=True)
reward_model_app = typer.Typer(
    help="Fine-tune a reward model on preferences or ratings, and score with it.",
    no_args_is_help=True,
)

SCORED_AT_ONCE = 512


@reward_model_app.command("fit")
def fit_reward_model(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            help="Rows with chosen and rejected, or with a score; or the folder of a `study`.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")],
    model: Annotated[
        str | None,
        typer.Option(
            help="A Hugging Face encoder or language model.  [default: ms-marco-MiniLM-L6-v2]"
        ),
    ] = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="[default: 2]")] = None,
    learning_rate: Annotated[
        float | None, typer.Option(min=1e-12, max=1, help="[default: lower for a wider model]")
    ] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Contexts in a step.  [default: 8]")
    ] = None,
    max_length: Annotated[
        int | None, typer.Option(min=16, help="The newest tokens to read.  [default: 512]")
    ] = None,
    harden: Annotated[bool, typer.Option(help="Also learn from corrupted replies.")] = True,
    question: Annotated[
        Literal["relevance", "diversity"], typer.Option(help="Which of a study's to learn.")
    ] = "relevance",
    seed: Annotated[int, typer.Option(min=0, max=2**32)] = 0,
    as_json: Json = False,
) -> None:
    """Fit a reward model, and test it on a fifth of the conversations.

    The same command resumes a fit that was stopped.
    """
    from raydialog.config.keys import validate
    from raydialog.rewards.feedback.reading import read_feedback
    from raydialog.rewards.finetuning.folder import FitRecord, Recipe, earlier_result
    from raydialog.storage import portable_name, user_path

    chosen = {
        "model": model and portable_name(model),
        "epochs": epochs,
        "learning_rate": learning_rate,
        "batch_size": batch_size,
        "max_length": max_length,
        "hardened": harden,
        "seed": seed,
    }
    recipe = validate(Recipe, {key: value for key, value in chosen.items() if value is not None})
    rows, out = read_feedback(files, question), user_path(out)
    if not (tested := earlier_result(out, FitRecord.of(recipe, rows))):
        from raydialog.rewards.finetuning import fitting  # Here, as torch is slow to import.

        tested = fitting.fit(rows, recipe, out)
    if as_json:
        print(json.dumps(tested.as_plain_data(), indent=1))
    else:
        _show(tested)
    log.info(f"Saved. Train on it with reward.kind=reward_model reward.model={out}")


@reward_model_app.command("score")
def score_with_reward_model(
    folder: Annotated[
        str, typer.Argument(metavar="DIR", help="From `reward-model fit` or TRL, or a hub name.")
    ],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Rows as for `fit`, rated or not.")],
) -> None:
    """Print each row's score. For a preference, that is the chosen reply's less the rejected's."""
    from raydialog.rewards.feedback.reading import read_replies
    from raydialog.rewards.models.reward_model import RewardModelReward, example_and_response

    rows, reward = iter(read_replies(file)), RewardModelReward(folder)
    while some := list(islice(rows, SCORED_AT_ONCE)):
        asked = (example_and_response(reply) for row in some for reply in row)
        scores = reward(*zip(*asked, strict=True)).reshape(len(some), -1)
        print("\n".join(f"{first - sum(rest):.4f}" for first, *rest in scores), flush=True)


@adem_app.command()
def fit(
    ratings: Annotated[
        list[Path], typer.Argument(help="Rows of context, reference, response and score.")
    ],
    out: Annotated[Path, typer.Option(help="The folder to write. It must not hold a fit.")],
    encoder: Annotated[
        str | None,
        typer.Option(
            help="A Hugging Face encoder, or a trial's model folder.  [default: all-MiniLM-L6-v2]"
        ),
    ] = None,
    scale: Annotated[
        tuple[float, float], typer.Option(metavar="LOW HIGH", help="The ends of the scale.")
    ] = (1, 5),
    plain: Annotated[
        bool, typer.Option("--plain", help="The paper's fit: one bilinear scorer, not hardened.")
    ] = False,
    members: Annotated[
        int | None, typer.Option(min=1, max=64, help="Scorers in the ensemble.  [default: 4]")
    ] = None,
    harden: Annotated[
        bool | None, typer.Option(help="Also learn from corrupted replies.  [default: harden]")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32)] = 0,
) -> None:
    """Fit ADEM, and test it on a fifth of the contexts.

    Public ratings: the RADE sets of Shi et al. (2023), in the GitHub repository shizhl/RADE.
    """
    from raydialog.config.rewards import SENTENCE_ENCODER
    from raydialog.rewards.adem.folder import Recipe, check_writable
    from raydialog.rewards.adem.ratings import read_ratings
    from raydialog.storage import portable_name, user_path

    recipe = Recipe(encoder=portable_name(encoder or SENTENCE_ENCODER), scale=scale, seed=seed)
    chosen = {"members": members, "hardened": harden}
    recipe = (recipe.plain() if plain else recipe).model_copy(
        update={key: value for key, value in chosen.items() if value is not None}
    )
    out = user_path(out)
    check_writable(out)
    rows = read_ratings(ratings, scale)

    from raydialog.rewards.adem import fitting  # after the checks, as torch is slow to import

    fitted, tested = fitting.fit(rows, recipe)
    fitted.save(out)
    _show(tested)
    if recipe.members > 1:
        print(f"\nA score is distrusted when the spread is over {fitted.max_disagreement:.3f}.")
    log.info(f"Saved. Train on it with reward.kind=adem reward.path={out}")


def _show(tested: "HeldOut") -> None:
    for file, agreements in groupby(tested.agreements, lambda agreement: agreement.file):
        found = list(agreements)
        kind = "ratings" if found[0].measure == "Pearson" else "preferences"
        print(f"{printable(file)} ({found[0].rows:,} {kind})")
        print(_agreement_table(found))
    for means in tested.means():
        print("The mean over files")
        print(_agreement_table(means))
    if not tested.wins:
        return
    heading = "\nHow often a real reply outscores a synthetic corruption of it"
    rows = [[f"  {kind}", f"{share:.1%}"] for kind, share in tested.wins.items()]
    if same := tested.wins_as_reference:
        heading += ", when the reference is"
        rows = [[*row, f"{same[kind]:.1%}"] for row, kind in zip(rows, tested.wins, strict=True)]
        rows.insert(0, ["", "another reply", "that reply"])
    print(heading, text_table(rows), sep="\n")


def _agreement_table(agreements: "list[Agreement]") -> str:
    def number(value: float) -> str:
        return "-" if math.isnan(value) else f"{value:.3f}"

    rows = [["  held out", agreements[0].measure, "± (95%)", "Spearman"]]
    rows += [
        [f"  {a.predictor}", *map(number, (a.value, a.margin, a.spearman))] for a in agreements
    ]
    return text_table(rows if agreements[0].measure == "Pearson" else [row[:3] for row in rows])


@adem_app.command()
def score(
    folder: Annotated[Path, typer.Argument(help="A folder written by `adem fit`.")],
    file: Annotated[Path, typer.Argument(help="Rows of context, reference and response.")],
) -> None:
    """Print a score for each row."""
    from raydialog.rewards.adem.ratings import read_exchanges
    from raydialog.storage import user_path

    examples = read_exchanges(file)

    from raydialog.rewards.adem.reward import AdemReward

    reward, distrusted = AdemReward(user_path(folder)), 0
    for start in range(0, len(examples), SCORED_AT_ONCE):
        judged = reward.rate(examples[start : start + SCORED_AT_ONCE])
        print("\n".join(f"{value:.4f}" for value in judged.values))
        distrusted += int((~judged.trusted).sum())
    if distrusted:
        log.info(f"The ensemble disagrees on {distrusted:,} of {len(examples):,} rows.")
