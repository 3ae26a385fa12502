"""The CPU kernels: one source, which setup.py builds once for each instruction set.

The files share one namespace. Each has a "Uses:" line that names the files whose names it uses,
and those come before it in this list. Imports from elsewhere are all in the prelude.
"""

include "prelude.pxi"
include "arrays.pxi"
include "message.pxi"

# One row: its element types, copying and arithmetic.
include "rows/codes.pxi"
include "rows/row.pxi"
include "rows/magnitude.pxi"

# The hash index from keys to slots.
include "index/buckets.pxi"
include "index/growth.pxi"
include "index/build.pxi"
include "index/packing.pxi"

# A table is an index and columns of rows.
include "table.pxi"
include "rows/first_values.pxi"

include "reading/read.pxi"
include "reading/pool.pxi"
include "reading/plain_sums.pxi"
include "reading/rank.pxi"

# Work on a batch's equal keys, which changes no table.
include "grouping/group.pxi"
include "grouping/sum.pxi"
include "grouping/reduce.pxi"
include "grouping/copy.pxi"
include "grouping/route.pxi"

include "writing/write.pxi"
include "writing/update.pxi"
include "writing/in_place.pxi"
include "writing/overflow.pxi"
include "writing/erase.pxi"

include "core.pxi"

# Work on several tables at once.
include "joint/bags.pxi"
include "joint/numbering.pxi"
include "joint/pool.pxi"
include "joint/features.pxi"
include "joint/fetched.pxi"
include "joint/sums.pxi"
include "joint/steps.pxi"
