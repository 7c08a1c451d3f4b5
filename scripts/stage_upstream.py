#!/usr/bin/env python3
"""Commits the patches to a git checkout of TensorRT-LLM, on its current branch. Pushes nothing.

Patches that are already upstream or not needed are skipped. If any other can't be staged, the checkout
stays as it was. See docs/upstreaming.md.
"""

import argparse
import gc
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts.upstreaming import pulls
from scripts.upstreaming.checkout import Checkout
from scripts.upstreaming.draft import Draft, StagingError
from tensorrt_llm_ext.patches.record import State


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("checkout", type=Path, metavar="CHECKOUT", help="a clean git checkout that holds tensorrt_llm/")
    add("--only", action="append", default=[], metavar="NAME", help="a patch and those it needs; repeatable")
    add("--signoff", action="store_true", help="add your Signed-off-by line, which upstream requires")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--check", action="store_true", help="find every anchor, and change nothing")
    add("--format-patch", type=Path, metavar="DIR", help="also write each commit to DIR, for `git am --keep`")
    try:
        stage(parser.parse_args())
    except (StagingError, OSError) as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 1
    return 0


def stage(args: argparse.Namespace) -> None:
    names, checkout = pulls.chosen(args.only), Checkout(args.checkout)
    stager = pulls.Stager(Draft(checkout.package), checkout.before_features())
    commits, width = list(stager.commits(names)), max(map(len, names))
    if args.format_patch:
        args.format_patch.mkdir(parents=True, exist_ok=True)
    checkout.commit(commits, args.signoff, only_check=args.check)
    for name in names:
        if (finding := stager.found[name]).state is not State.APPLIED:
            print(f"{name:{width}}  skipped, {finding.state.value}: {finding.reason}")
        for commit in (commit for commit in commits if commit.patch == name):
            note = commit.note and f"\n{'':{width}}    {commit.note}"
            print(
                f"{name:{width}}  {'can be staged' if args.check else 'committed'}: {commit.pull.title}{note}"
            )
    if args.format_patch:
        titles = [
            pull.title
            for name in names
            if not pulls.PATCHES[name].overlay_only
            for pull in pulls.pulls_of(name)
        ]
        for file in checkout.format_patches(titles, args.format_patch.resolve()):
            print(f"wrote {file}")


if __name__ == "__main__":
    gc.disable()  # syntax trees hold no cycles, and walking them would double the time
    sys.exit(main())
