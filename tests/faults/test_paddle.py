import os
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import sparsetable as st
from tests.helpers import run_python

ROWS = st.SelectedRows([4, 2], [[1.0], [2.0]], 5)


def test_a_write_that_fails_leaves_the_old_file(tmp_path):
    st.io.write_paddle(ROWS, path := tmp_path / "rows")
    printed = run_python(f"""
        import resource, numpy as np, sparsetable as st
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        try:
            st.io.write_paddle(st.SelectedRows(range(1000), np.ones((1000, 4))), {str(path)!r})
        except OSError as error:
            print(error)
    """)
    assert "too large" in printed
    assert np.array_equal(st.io.read_paddle(path).to_dense(), ROWS.to_dense())
    assert list(tmp_path.iterdir()) == [path]


def test_a_write_keeps_links_permissions_and_pipes(tmp_path):
    path, link, pipe = (tmp_path / name for name in ("rows", "link", "pipe"))
    path.touch(0o600)
    link.symlink_to(path)
    st.io.write_paddle(ROWS, link)
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o600
    os.mkfifo(pipe)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(st.io.write_paddle, ROWS, pipe)
        assert pipe.read_bytes() == path.read_bytes() != b""
