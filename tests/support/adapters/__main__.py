"""python -m tests.support.adapters FIRST-LAST: compares netpick with the real NCCL on the sites of those seeds."""

import sys
from collections import Counter

from tests.support.adapters import random_sites
from tests.support.nccl import library


def main(seed_range):
    first, _, last = seed_range.partition("-")
    for release in library.RELEASES:
        library.load_library(release)  # load once here, so that the forked jobs inherit it
    counts = Counter()
    for seed in range(int(first), int(last or first) + 1):
        outcome = random_sites.classify_outcome(random_sites.make_site(seed))
        counts[outcome] += 1
        print(f"{seed}: {outcome}", flush=True)
    print(*(f"{count:4} {outcome}" for outcome, count in sorted(counts.items())), sep="\n")
    return bool(counts[random_sites.CHANGED_NEEDLESSLY] or counts[random_sites.STILL_BROKEN])


sys.exit(main(sys.argv[1]))
