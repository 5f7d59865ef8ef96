#!/bin/sh
# Describes HEAD as `git describe` would, for a version of 0.2.TIME.postN+gCOMMIT with no tag.
# TIME is that of the newest commit, so a shallow clone has it too. N counts on from there, for
# commits of the same second or from a clock that is behind.
git log --reverse --topo-order --format='%ct %h' --abbrev=7 |
    awk '$1 > time { time = $1; n = 0 } { n++; commit = $2 } END { printf "0.2.%s-%d-g%s", time, n, commit }'
git diff --quiet HEAD || printf -- -dirty
