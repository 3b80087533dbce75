"""Recognises the commands that start a server, by themselves or through another program."""

import re
from dataclasses import dataclass, field

from hpu_attn.tools.doctor.recipe.contents import UNKNOWN
from hpu_attn.tools.doctor.recipe.serve_flags import RULES, parse_flags

# These take a server's command as mere text.
TEXT_PROGRAMS = (
    *("echo", "printf", "grep", "egrep", "pgrep", "pkill", "killall", "awk", "sed", "logger"),
    *("[", "[[", "test", ":", "cat", "trap"),
)
_PROGRAMS = ("vllm", "hpu-attn", "hpu_attn", "vllm.entrypoints.cli.main", UNKNOWN)
_SHELLS = ("sh", "bash", "dash", "zsh", "ash", "ksh")
_WRAPPERS = ("exec", "nohup", "sudo", "srun", "sbatch")
_SCRIPT_RUNNERS = (*_SHELLS, "ssh", "su", "runuser", "tmux", "screen", "sbatch", "flock")
_MENTION = re.compile(
    r"""(vllm|hpu[-_]attn)[\s"',\\]{1,40}serve\b|entrypoints[\w./]{1,20}api_server"""
)
_API_SERVER = re.compile(r"entrypoints[\w./]{1,20}api_server(\.py)?$")
_USUAL_FLAGS = {
    *("--model", "--served-model-name", "--max-model-len", "--max-num-seqs", "--block-size"),
    *("--tensor-parallel-size", "--gpu-memory-utilization", "--enforce-eager"),
    *("--reasoning-parser", "--enable-auto-tool-choice", "--enable-lora"),
    *RULES.keys() - {"--device"},
}
_CONTAINER_PROGRAMS = ("docker", "podman", "nerdctl")
# Every other option of `docker run` and `docker exec` takes a value.
_DOCKER_SWITCHES = (
    *("--rm", "--detach", "--interactive", "--tty", "--privileged", "--init", "--read-only"),
    *("--publish-all", "--no-healthcheck", "--oom-kill-disable", "--quiet", "--sig-proxy"),
    *("--replace", "--env-host", "--disable-content-trust", "--use-api-socket"),
)


@dataclass
class Container:
    image: str = ""
    variables: dict[str, str] = field(default_factory=dict)
    entrypoint: list[str] = field(default_factory=list)  # empty if the image's is used
    command: list[str] = field(default_factory=list)
    reads_env_file: bool = False

    def may_serve(self) -> bool:
        """Whether its variables are worth judging, though it shows no server's command."""
        prefixes = ("VLLM_", "PT_HPU", "HPU_ATTN_")
        return self._has_server_image() or any(name.startswith(prefixes) for name in self.variables)

    def arguments_for_image(self) -> list[str] | None:
        """The command, if it is meant for an image whose entry point is `vllm serve`."""
        if self.entrypoint or not self.command:
            return None
        words = self.command[1:] if self.command[0] == "serve" else self.command
        if not any(word.startswith(("--", "-tp")) for word in words[:2]):
            is_hub_name = len(words) == 1 and re.fullmatch(r"\w[\w.-]*/[\w.-]+(?<!\.sh)", words[0])
            return words if is_hub_name and self._has_server_image() else None
        if words[0].endswith((".sh", ".py")) or "--config-file" in words:
            return None  # The last is for the entry point of vllm-gaudi's image.
        return words if self._has_server_image() or has_serve_flags(words) else None

    def _has_server_image(self) -> bool:
        return bool(re.search("vllm|hpu.attn", self.image))


def program_name(word: str) -> str:
    return word.rpartition("/")[2]


def mentions_server(text: str) -> bool:
    return bool(_MENTION.search(text))


def has_serve_flags(words: list[str]) -> bool:
    return not _USUAL_FLAGS.isdisjoint(parse_flags(words, of_vllm=None))


def server_arguments(words: list[str]) -> list[str] | None:
    """What follows `vllm serve`, behind any wrappers such as nohup, srun or numactl."""
    for index, word in enumerate(words):
        if _API_SERVER.search(word):
            return words[index + 1 :]
        if program_name(word) in _PROGRAMS and words[index + 1 : index + 2] == ["serve"]:
            return words[index + 2 :]
    return None


def inner_script(words: list[str]) -> tuple[str, list[str]] | None:
    """The script that the command gives to a shell, as `bash -c` and `ssh` do, and its $1, $2..."""
    runner = None
    for index, word in enumerate(words):
        if program_name(word) in _SCRIPT_RUNNERS:
            runner = program_name(word)
        elif runner in _SHELLS:
            if re.fullmatch(r"-[a-z]{0,8}c[a-z]{0,8}", words[index - 1]) and word != "--":
                return word, words[index + 2 :]
            if words[index - 2 : index] == ["-c", "--"]:
                return word, words[index + 2 :]
        elif runner and " " in word and mentions_server(word):
            return word.removeprefix("--wrap="), []
    return None


def runs_scripts(words: list[str]) -> bool:
    return any(program_name(word) in _SCRIPT_RUNNERS for word in words)


def runs_script_file(words: list[str]) -> bool:
    for word in words:
        if not word.startswith("-") and program_name(word) not in (*_SHELLS, *_WRAPPERS):
            return word.endswith(".sh")
    return False


def docker_run(words: list[str]) -> Container | None:
    """The container of `docker run`, or of a similar command."""
    names = [program_name(word) for word in words]
    program = next((i for i, name in enumerate(names) if name in _CONTAINER_PROGRAMS), None)
    if program is None:
        return None
    for index in range(program + 1, min(program + 5, len(words))):
        if words[index] in ("run", "create", "exec"):
            return _container_of(words[index + 1 :])
    return None


def _container_of(arguments: list[str]) -> Container:
    container = Container()
    remaining = arguments[::-1]
    while remaining and not container.image:
        word = remaining.pop()
        # An unknown word is the image, unless more of Docker's options follow it.
        if word == UNKNOWN and remaining and re.match(r"-[a-z]$|--(env|name|rm)\b", remaining[-1]):
            continue
        if not word.startswith("-"):
            container.image = word
            continue
        option, value = _docker_option(word)
        if option and value is None:
            value = remaining.pop() if remaining else ""
        if option in ("-e", "--env") and value and "=" in value:
            name, _, text = value.partition("=")
            container.variables[name] = text
        elif option == "--entrypoint" and value:
            container.entrypoint = [value]
        elif option == "--env-file":
            container.reads_env_file = True
    container.command = remaining[::-1]
    return container


def _docker_option(word: str) -> tuple[str, str | None]:
    """The option that takes a value, if any, and the value if it is within the same word."""
    if word.startswith("--"):
        option, equals, value = word.partition("=")
        if option in _DOCKER_SWITCHES:
            return "", None
        return option, value if equals else None
    letters = word[1:].lstrip("ditPqT")  # Switches may come first, as in -ite.
    if not letters:
        return "", None
    return f"-{letters[0]}", letters[1:].removeprefix("=") or None
