"""Finds the variables and the server's command in a script, or in a file that is nearly one."""

import json
import re
import shlex
from contextlib import suppress
from itertools import dropwhile, pairwise

from hpu_attn.config.errors import InputError
from hpu_attn.config.files import MOST_LEVELS, TOO_DEEP
from hpu_attn.tools.doctor.recipe.contents import Recipe
from hpu_attn.tools.doctor.recipe.shell import NAME, commands, expand

READS_ANOTHER_FILE = "The recipe reads another file. Give that one first, with --recipe."
_MOST_WORDS = 4096  # in an array
_ASSIGNMENT = re.compile(rf"({NAME})(\+?)=(.*)", re.DOTALL)
_DECLARING = ("export", "declare", "typeset", "local", "readonly")
_LEADING = ("then", "else", "do", "{", "$", "exec", "sudo", "nohup", "time")
_SERVER = re.compile(r"(^|[\s/])(vllm|hpu[-_]attn|vllm\.entrypoints\.cli\.main) serve$|api_server$")
_LINE_OF_ENV_FILE = re.compile(rf"(?:export\s+)?({NAME})(?:\s*=\s*(.*?);?)?(?:\s+#.*)?")
# A Dockerfile and a systemd unit, as a script would say it.
_DIALECTS = (
    (rf"^ENV +({NAME}) +(?!=)(.*)", r'export \1="\2"'),
    (r"^(ENV |ARG |Environment=)", "export "),
    (r"^ExecStart=", ""),
    (r"^EnvironmentFile=", "source "),
    (r"^(Description=|Documentation=).*", ""),
)


def read_script(text: str, recipe: Recipe) -> None:
    lines = [line.strip() for line in text.split("\n")]
    if all(map(_fits_env_file, lines)):
        text = "\n".join(map(_quoted, lines))
    for pattern, replacement in _DIALECTS:
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    text = re.sub(r"(?m)^(ENTRYPOINT|CMD) +(\[(?:\\\n|.)*\])", _from_json, text)
    Reader(recipe).read(text)


def _fits_env_file(line: str) -> bool:
    one_value = not re.search(rf"\\$|\sserve\b|api_server|=\S*;?\s+(export\s+)?{NAME}=|=\(", line)
    return not line or line[0] == "#" or bool(one_value and _LINE_OF_ENV_FILE.fullmatch(line))


def _quoted(line: str) -> str:
    """In an env file a value needs no quotes, and a name alone takes the caller's value."""
    if not (found := _LINE_OF_ENV_FILE.fullmatch(line)) or found[2] is None:
        return ""
    if found[2].startswith(("'", '"')):
        return re.sub(r"\s*=\s*", "=", line, count=1)
    return '{}="{}"'.format(found[1], re.sub(r'["\\`]', r"\\\g<0>", found[2]))


def _from_json(found: re.Match[str]) -> str:
    with suppress(ValueError, TypeError, RecursionError):  # Docker too then takes it for a script.
        words = shlex.join(json.loads(found[2].replace("\\\n", "")))
        return f"{found[1]} {words}" + "\n" * found[2].count("\n")
    return found[0]


class Reader:
    """Follows a script from top to bottom, as if every branch were taken."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._arrays = recipe, dict[str, list[str]]()

    def read(self, text: str, depth: int = 0) -> None:
        if depth > MOST_LEVELS:
            raise InputError(TOO_DEEP)
        for line, words in commands(text):
            words = list(dropwhile(_LEADING.__contains__, words))
            if words and words[0] in ("if", "case"):
                self._recipe.note("The recipe has branches. All are read, and the last value wins.")
            if words and re.match(r"--[a-z]|(VLLM|PT|HPU)_\w+:?$", words[0]):
                raise InputError(
                    f"line {line} begins with a flag, and so sets nothing. Write NAME=value, and "
                    "end a line that goes on with a backslash. A YAML file's name ends in .yaml."
                )
            declares = bool(words) and words[0] in _DECLARING
            own = self._recipe.variables.copy() if words and "=" in words[0] else None
            others = self._assign(words[declares:], declares)
            if not self.run(others, depth) and others and not declares and own is not None:
                self._recipe.variables = own  # They were for another program.

    def _assign(self, words: list[str], declares: bool) -> list[str]:
        """Take the assignments, and return the other words, expanded."""
        variables, others = self._recipe.variables, list[str]()
        for word in words:
            if not (found := _ASSIGNMENT.fullmatch(word)) or (others and not declares):
                others += self._expanded(word)
                continue
            name, appends, value = found.groups()
            if value.startswith("("):
                items = (item for _, line in commands(value[1:-1]) for item in line)
                before = self._arrays.get(name, []) if appends else []
                self._arrays[name] = _limited(before, *map(self._expanded, items))
            else:
                whole = f"${{{name}}}{value}" if appends and name in variables else value
                variables[name] = expand(whole, variables, split=False)[0]
        if declares:  # Such as systemd's "NAME=value".
            self._take(others)
        return [] if declares else others

    def _expanded(self, word: str) -> list[str]:
        if array := re.fullmatch(rf'"?\$\{{({NAME})\[[@*]\]\}}"?', word):
            return self._arrays.get(array[1], [])
        return [] if word in ("$@", '"$@"', "$*") else expand(word, self._recipe.variables)

    def _take(self, words: list[str]) -> None:
        found = filter(None, map(_ASSIGNMENT.fullmatch, words))
        self._recipe.variables |= {assignment[1]: assignment[3] for assignment in found}

    def run(self, words: list[str], depth: int = 0) -> bool:
        """Take what one expanded command says. Returns whether it bears on the server."""
        if words[:1] == ["eval"]:
            self.read(" ".join(words[1:]), depth + 1)
            return True
        if words[:1] == ["unset"]:
            for name in words[1:]:
                self._recipe.variables.pop(name, None)
        if words[:1] in (["source"], ["."]) or any(x.startswith("--env-file") for x in words):
            self._recipe.note(READS_ANOTHER_FILE)
        in_docker = bool({"docker", "podman"} & {*words[:3]}) and "run" in words[:4]
        for at, (before, word) in enumerate(pairwise(["", *words]), 1):
            if in_docker and (before in ("-e", "--env") or word.startswith("--env=")):
                self._take([word.removeprefix("--env=")])
            elif "env" in words[: at - 1] and _ASSIGNMENT.match(word):
                self._take([word])
            elif re.fullmatch(r"-\w*c", before) and any(x.endswith("sh") for x in words[:at]):
                self.read(word, depth + 1)
                return True
            elif _SERVER.search(f"{before} {word}") and words[0] not in ("echo", "printf", "pkill"):
                self._recipe.serve(words[at:])
                return True
            elif in_docker and word.partition("=")[0] == "--model":  # for the image's entry point
                self._recipe.serve(words[at - 1 :])
                return True
        if words[:1] == ["CMD"] and self._recipe.arguments is not None:
            self._recipe.arguments += words[1:]
        return in_docker


def _limited(*lists: list[str]) -> list[str]:
    if sum(map(len, lists)) > _MOST_WORDS:
        raise InputError(f"an array in it expands to more than {_MOST_WORDS} words.")
    return [word for words in lists for word in words]
