"""Does seeded, random things to files, and prints all that it sees. Run as `make FOLDER`, then as `work FOLDER`."""

import errno
import os
import random
import shutil
import sys
from pathlib import Path

CASES, STEPS = 120, 25
NAMES = ("a", "b", "d", "e", "link")


def make(case):
    for folder in ("d/d", "e"):
        (case / folder).mkdir(parents=True)
    for name in ("a", "d/a", "d/b", "d/d/a"):
        (case / name).write_text(f"old {name}")
    (case / "link").symlink_to("d")


def write(path, mode):
    with path.open(mode) as file:
        file.write("new")
        return file.name == str(path)


def inside(folder):
    top = Path.cwd()
    os.chdir(folder)
    try:
        Path("b").write_text("from inside")
        return Path.cwd().relative_to(top), sorted(entry.name for entry in os.scandir())
    finally:
        os.chdir(top)


def contents():
    return sorted(
        (path, path.readlink() if path.is_symlink() else path.is_dir() or path.read_text())
        for parent, folders, files in os.walk(".")
        for path in (Path(parent, name) for name in (*folders, *files))
    )


ACTIONS = {
    **{mode: lambda path, _, mode=mode: write(path, mode) for mode in ("w", "a", "x", "r+")},
    "read": lambda path, _: path.read_text(),
    "mkdir": lambda path, _: path.mkdir(),
    "makedirs": lambda path, _: path.mkdir(parents=True, exist_ok=True),
    "unlink": lambda path, _: path.unlink(),
    "rmdir": lambda path, _: path.rmdir(),
    "rmtree": lambda path, _: shutil.rmtree(path),
    "rename": lambda path, other: path.rename(other),
    "replace": lambda path, other: path.replace(other),
    "copy": lambda path, other: shutil.copy2(path, other),
    "symlink": lambda path, other: path.symlink_to(other.name),
    "truncate": lambda path, _: os.truncate(path, 2),
    "chmod": lambda path, _: path.is_file() and (path.chmod(0o600), path.stat().st_mode),
    "list": lambda path, _: sorted(child.name for child in path.iterdir()),
    "glob": lambda path, _: sorted(path.glob("*/a")),
    "chdir": lambda path, _: inside(path),
}


def work(seed):
    draw = random.Random(seed)
    for _ in range(STEPS):
        name = draw.choice(list(ACTIONS))
        paths = [Path(*draw.choices(NAMES, k=draw.choice((1, 1, 2, 2, 3)))) for _ in range(2)]
        try:
            result = ACTIONS[name](*paths)
        except OSError as error:
            # Where several things are wrong with a rename, systems differ in which they name.
            result = "failed" if name in ("rename", "replace") else errno.errorcode.get(error.errno, "refused")
        print(seed, name, *paths, result)
    print(seed, contents())


if __name__ == "__main__":
    task, root = sys.argv[1], Path(sys.argv[2]).absolute()
    for seed in range(CASES):
        if task == "make":
            make(root / str(seed))
        else:
            os.chdir(root / str(seed))
            work(seed)
