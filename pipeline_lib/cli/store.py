"""`reelmill store`."""

import argparse
from pathlib import Path

from pipeline_lib.errors import ReelmillError
from pipeline_lib.fileio import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", help="without one, it shows the sizes")
    actions.add_parser("verify", help="read every item and checkpoint, and check its hash")
    prune = actions.add_parser("prune", help="list what no workspace, branch, tag or experiment uses")
    prune.add_argument("--delete", action="store_true", help="delete that too; safe beside a running job")
    prune.add_argument("--runs", action="store_true", help="also the checkpoints of finished runs that are unused")
    for name, direction in {"push": "to", "pull": "from"}.items():
        copy = actions.add_parser(name, help=f"copy what is missing {direction} another place")
        copy.add_argument("url", metavar="URL", help="a folder, or a URL that fsspec opens, such as s3://bucket/store")
        copy.add_argument("--runs", action="store_true", help="checkpoints too; pull those only from people you trust")


def run(arguments: argparse.Namespace) -> None:
    from pipeline_lib.maintenance import inventory, prune, sync
    from pipeline_lib.preflight import store_of

    root = Path.cwd()
    store = store_of(root)
    if arguments.action != "pull" and not store.latents.folder.is_dir():
        raise ReelmillError(f"there is no store at {store.folder}. Check runtime.store, or run `dvc repro extract`.")
    if arguments.action == "push":
        is_folder = "://" not in arguments.url
        if is_folder and user_path(arguments.url, root).resolve().is_relative_to(root):
            cause = f"{arguments.url} is within the project, where git would take it in"
            raise ReelmillError(f"{cause}. Give another place.")
        sync.push(store, arguments.url, arguments.runs)
    elif arguments.action == "pull":
        sync.pull(store, arguments.url, arguments.runs)
    elif arguments.action == "prune":
        store.create()
        prune.prune(store, root, arguments.delete, arguments.runs)
    elif arguments.action == "verify":
        inventory.verify(store)
    else:
        inventory.show_sizes(store)
