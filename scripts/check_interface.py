"""Checks that the public C headers and Python signatures only grow.

Both are read as a list of promises, such as a field's offset or an argument's default. Each
promise in the committed baseline must hold, and no known function may need a new argument.
"""

import argparse
import ast
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BASELINE = Path("scripts/interface.txt")
FORMAT = "# Format 1. Written by scripts/check_interface.py --update; lines are only ever added."
NEEDS = " needs "


def tidy(text: str) -> str:
    return " ".join(text.replace("*", " * ").split())


def split_declaration(text: str) -> tuple[str, str]:
    """The type and the name in a declaration of one thing, as in `int64_t shape[6]`."""
    name = re.search(r"\(\*(\w+)\)", text) or re.search(r"(\w+)(?:\[[^]]*\])*\s*$", text)
    if not name or name[1] == "void":
        return tidy(text), ""
    return tidy(text[: name.start(1)] + text[name.end(1) :]), name[1]


def fields_of(body: str) -> Iterator[tuple[str, str]]:
    for declaration in filter(str.strip, body.split(";")):
        first, *others = [declaration] if "(" in declaration else declaration.split(",")
        kind, name = split_declaration(first)
        yield kind, name
        for other in others:
            yield split_declaration(re.split(r"[*[]", kind)[0] + " " + other)


def measured(source: str) -> Iterator[tuple[str, str]]:
    """Promises that end in a number, with the C expression that gives it."""
    for body in re.findall(r"\benum\b[^{;()]*\{(.*?)\}", source, re.S):
        for name in re.findall(r"(?:^|,)\s*(\w+)", body):
            yield f"{name} is", name
    for struct, body in re.findall(r"\bstruct (\w+) \{(.*?)\}", source, re.S):
        fields = list(fields_of(body))
        if fields[0][1] != "struct_size":  # Only a struct that tells its size can grow.
            yield f"{struct} has size", f"sizeof(struct {struct})"
        for kind, name in fields:
            if not name.startswith("reserved"):
                yield f"{struct}.{name} is {kind} at", f"offsetof(struct {struct}, {name})"


def c_promises(include: Path) -> Iterator[str]:
    headers = sorted(header.relative_to(include) for header in include.rglob("*.h"))
    yield from (f"{header} exists" for header in headers)
    source = "\n".join((include / header).read_text() for header in headers)
    source = re.sub(r"/\*.*?\*/|\\\n", " ", source, flags=re.S)
    for name, value in re.findall(r"^#define (\w+)\b(.*\S)", source, re.M):
        yield f"{name} exists" if "_VERSION_" in name else f"{name} is {tidy(value)}"
    source = re.sub(r"^#.*", "", source, flags=re.M)
    for name in re.findall(r"\} (\w+);", source):
        yield f"{name} exists"
    for declaration in re.findall(r"\btypedef ([^{;]*);", source):
        kind, name = split_declaration(declaration)
        yield f"{name} is {kind}"
    for start, parameters in re.findall(r"RAFTER_API (.*?)\((.*?)\);", source, re.S):
        result, name = split_declaration(start)
        kinds = ", ".join(split_declaration(each)[0] for each in parameters.split(","))
        yield f"{name} is {result} ({kinds})"

    program = [f"#include <{header}>" for header in ("stddef.h", "stdio.h", *headers)]
    prints = [f'printf("{text} %ld\\n", (long){number});' for text, number in measured(source)]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [os.environ.get("CC", "cc"), f"-I{include}", "-xc", "-", "-o", f"{folder}/measure"],
            input="\n".join([*program, "int main(void) {", *prints, "}"]),
            text=True,
            check=True,
        )
        yield from subprocess.check_output([f"{folder}/measure"], text=True).splitlines()


def signature_promises(name: str, arguments: ast.arguments) -> Iterator[str]:
    positional = [*arguments.posonlyargs, *arguments.args]
    missing = [None] * (len(positional) - len(arguments.defaults))
    defaults = [*missing, *arguments.defaults, *arguments.kw_defaults]
    for place, argument in enumerate([*positional, *arguments.kwonlyargs]):
        if argument.arg in ("self", "cls"):
            continue
        if argument in positional:
            yield f"{name} takes {argument.arg} at {place}"
        if argument not in arguments.posonlyargs:
            yield f"{name} takes {argument.arg} by name"
        if default := defaults[place]:
            yield f"{name} defaults {argument.arg} to {ast.unparse(default)}"
        else:
            yield f"{name}{NEEDS}{argument.arg}"
    if arguments.vararg:
        yield f"{name} takes any arguments"
    if arguments.kwarg:
        yield f"{name} takes any keywords"


def names_of(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Assign | ast.AnnAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        return [target.id for target in targets if isinstance(target, ast.Name)]
    return []


def definition_promises(name: str, node: ast.stmt | None) -> Iterator[str]:
    yield f"{name} exists"
    if isinstance(node, ast.FunctionDef):
        yield from signature_promises(name, node.args)
    elif isinstance(node, ast.ClassDef):
        for member in node.body:
            for each in names_of(member):
                if not each.startswith("_") or each in ("__init__", "__call__"):
                    yield from definition_promises(f"{name}.{each}", member)


def find_definition(modules: dict[str, ast.Module], module: str, name: str) -> ast.stmt | None:
    """Follows the package's own imports. The last definition wins, as it does in Python."""
    for node in reversed(modules[module].body if module in modules else []):
        if name in names_of(node):
            return node
        for alias in node.names if isinstance(node, ast.ImportFrom) else []:
            if (alias.asname or alias.name) == name and node.module != module:
                return find_definition(modules, node.module, alias.name)
    return None


def python_promises(folder: Path) -> Iterator[str]:
    modules = {}
    for file in folder.rglob("*.py"):
        name = ".".join(file.relative_to(folder).with_suffix("").parts)
        modules[name.removesuffix(".__init__")] = ast.parse(file.read_text())
    for module, tree in modules.items():
        if "._" in module:
            continue
        yield f"{module} exists"
        if listed := find_definition(modules, module, "__all__"):
            names = ast.literal_eval(listed.value)
        else:
            names = [each for node in tree.body for each in names_of(node) if each[0] != "_"]
        for name in names:
            yield from definition_promises(
                f"{module}.{name}", find_definition(modules, module, name)
            )


def breaches(baseline: set[str], current: set[str]) -> Iterator[str]:
    for promise in sorted(baseline - current):
        if NEEDS not in promise:
            yield f"no longer true: {promise}"
    for promise in sorted(current - baseline):
        if NEEDS in promise and f"{promise.split(NEEDS)[0]} exists" in baseline:
            yield f"new, and old callers do not know: {promise}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--update", action="store_true", help="add what is new to the baseline")
    parser.add_argument("--root", type=Path, default=ROOT, help="another source tree")
    options = parser.parse_args()
    file = options.root / BASELINE
    lines = [FORMAT] if options.update and not file.exists() else file.read_text().splitlines()
    if lines[:1] != [FORMAT]:
        sys.exit(f"{file} must start with: {FORMAT}")
    baseline = set(lines[1:])
    current = {*c_promises(options.root / "include"), *python_promises(options.root / "python")}
    if faults := list(breaches(baseline, current)):
        sys.exit("\n".join(f"FAILED: {fault}" for fault in faults))
    if options.update:
        file.write_text("\n".join([FORMAT, *sorted(current), ""]))
    elif added := len(current - baseline):
        print(f"{added} promises are not in {BASELINE} yet; add them with --update.")
    print(f"All {len(baseline)} promises of the public interface hold.")


if __name__ == "__main__":
    main()
