def count_w3(completions, **kwargs):
    return [completion[0]["content"].count("w3") for completion in completions]
