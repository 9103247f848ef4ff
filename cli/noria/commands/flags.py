"""Checks the flags before Typer does, which alone would read `-mli` as `-m li` and `-fit` as `-f it`."""

from collections.abc import Mapping

from noria.errors import UsageError

_SWITCH_VALUES = ("on", "off", "auto", "0", "1", "true", "false")

# llama.cpp's flags that change nothing here.
HARMLESS = frozenset(
    [
        "--jinja",
        "--no-display-prompt",
        "--no-warmup",
        "--warmup",
        "--simple-io",
        "--perf",
        "--no-perf",
        "--no-escape",
        "--no-context-shift",
        "--mmap",
        "--prompt-cache-all",
        "-ndio",
        "--no-direct-io",
        "-cb",
        "--cont-batching",
        "-kvu",
        "--kv-unified",
        "--no-webui",
    ]
)
HARMLESS_WITH_VALUE = frozenset(["-ub", "--ubatch-size", "-tb", "--threads-batch"])
HARMLESS_WITH_OPTIONAL_VALUE = frozenset(["-fa", "--flash-attn", "-co", "--color"])

# Spellings that stand for another option with a value.
SHORTHANDS = {"-nr": ("--repack", "off"), "--no-repack": ("--repack", "off")}
IMPLIED_VALUES = {"--repack": "on"}

_REFUSED = {
    "-sm --split-mode -ts --tensor-split --rpc": "--tp-size shares a model among GPUs or hosts",
    "--context-shift": "--kv-budget gives a rolling window",
    "--context --context-tokens": "files are searched for a single prompt and in a chat only",
    "--grammar --grammar-file": "--json-schema constrains the output",
    "-np --parallel": "`noria batch` and `noria serve` run several requests at once",
    "--lora --lora-scaled --control-vector --control-vector-scaled": "merge it into the model first",
    "-mm --mmproj --image --audio": "models are run on text only",
    "-md --model-draft --draft --draft-max --draft-min --spec-type": "--pld drafts without a second model",
    "--rope-scaling --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx --yarn-ext-factor "
    "--yarn-attn-factor --yarn-beta-slow --yarn-beta-fast --override-kv": "the model file's settings are used",
    "--samplers --sampler-seq --sampling-seq --mirostat --mirostat-lr --mirostat-ent --typical --typical-p "
    "--top-nsigma --top-n-sigma --xtc-probability --xtc-threshold --dynatemp-range --dynatemp-exp --dry-multiplier "
    "--dry-base --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker": "--help lists the samplers",
    "-ot --override-tensor -ncmoe --n-cpu-moe -mg --main-gpu -nkvo --no-kv-offload": (
        "place the model with --device, -ngl and --cpu-moe"
    ),
    "-fit --fit -fitt --fit-target -fitc --fit-ctx": "the memory plan is automatic; --memory limits it",
    "-mli --multiline-input": "in a chat, paste the lines or press Alt-Enter between them",
    "--chat-template --no-jinja": "use --chat-template-file",
    "--in-prefix --in-suffix --in-prefix-bos": "use --chat-template-file or --raw",
    "-e --escape": "backslashes stay as they are; in a shell, write $'a\\nb'",
    "-rtr --run-time-repack -mmp": "use --repack and --no-mmap",
    "--chunks": "the whole text is scored; cut the file first",
    "-sp --special": "control tokens are not printed; --json lists every token id",
    "--reasoning-budget --reasoning-format": "use --reasoning on|off|auto",
}
REFUSED = {flag: reason for flags, reason in _REFUSED.items() for flag in flags.split()}


def _unknown(flag: str, known: Mapping[str, bool]) -> UsageError:
    import difflib

    if flag in REFUSED:
        return UsageError(f"{flag} is not supported: {REFUSED[flag]}")
    if known.get(flag[:2]) and flag[2:].isdigit():
        return UsageError(f"no such option: {flag} (did you mean {flag[:2]} {flag[2:]}?)")
    similar = difflib.get_close_matches(flag, known, n=1, cutoff=0.75)
    return UsageError(f"no such option: {flag}" + (f" (did you mean {similar[0]}?)" if similar else ""))


def exact_arguments(arguments: list[str], known: Mapping[str, bool]) -> list[str]:
    """The arguments with only known flags left. `known` says of each flag whether it takes a value."""
    result: list[str] = []
    rest = arguments[::-1]
    while rest:
        argument = rest.pop()
        if argument == "--":
            return [*result, argument, *rest[::-1]]
        if argument == "-" or not argument.startswith("-"):
            result.append(argument)
            continue
        flag, equals, value = argument.partition("=")
        if flag.startswith("--"):
            flag = flag.replace("_", "-")
        value_follows = bool(rest) and not rest[-1].startswith("-")
        if flag in known and not known[flag]:
            if equals:
                raise UsageError(f"{flag} takes no value")
            result.append(flag)
        elif flag in known or flag in HARMLESS_WITH_VALUE:
            if not equals and flag in IMPLIED_VALUES and not value_follows:
                value = IMPLIED_VALUES[flag]
            elif not equals:
                if not rest:
                    raise UsageError(f"{flag} needs a value")
                value = rest.pop()
            result += [flag, value] if flag in known else []
        elif argument in SHORTHANDS and SHORTHANDS[argument][0] in known:
            result += SHORTHANDS[argument]
        elif flag in HARMLESS_WITH_OPTIONAL_VALUE:
            if not equals and value_follows and rest[-1] in _SWITCH_VALUES:
                rest.pop()
        elif flag not in HARMLESS:
            raise _unknown(flag, known)
    return result
