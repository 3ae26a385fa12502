"""What can be checked with the real CuPy and NVIDIA's compiler, but no GPU."""

import tomllib
from pathlib import Path

import pytest

from tests.gpu.devices import has_gpu
from tests.helpers import run_python


@pytest.mark.parametrize("architecture", ["75", "90"])
def test_every_variant_compiles_with_nvrtc_and_spills_no_register(architecture):
    pytest.importorskip("cupy")
    run_python(f"""
        import re
        from concurrent.futures import ThreadPoolExecutor

        from cupy.cuda import nvrtc
        from sparsetable._store.cuda import kernels

        def check(module):
            program = nvrtc.createProgram(module.source(), "kernels.cu", [], [])
            # CuPy adds -ftz.
            options = [*kernels.OPTIONS, "-ftz=true", "-arch=sm_{architecture}", "-Xptxas=-v"]
            try:
                nvrtc.compileProgram(program, options)
            finally:
                log = nvrtc.getProgramLog(program)
                assert not re.search("warning|error", log), log
            spills = re.findall(r"(\\d+) bytes (?:spill|stack)", log)
            assert set(spills) == {{"0"}}, (module.macros, log)
            ptx = nvrtc.getPTX(program).decode()
            assert nvrtc.getCUBIN(program)
            for name in re.findall(r"^KERNEL (\\w+)", module.source(), re.MULTILINE):
                assert f".entry {{name}}(" in ptx
            # Any of these would change the first values' bits, or make a run differ from the last.
            assert not re.findall(r"fma[.]|[.]approx|div[.]full|(?:atom|red)[.]\\S*f\\d\\d", ptx)

        elements = sorted({{*kernels._ELEMENTS.values()}})
        rows = [kernels._rows(element, vector) for element in elements for vector in (1, 4)]
        floats = [module for module in rows if "read.cu" in module.files]
        steps = [kernels.stepping(each, name) for each in floats for name in kernels.FORMULAS]
        modules = [kernels.KEYS, *map(kernels.copying, kernels.UNITS), *rows, *steps]
        with ThreadPoolExecutor(2) as pool:
            assert len(list(pool.map(check, modules))) == 72
    """)


def test_no_extra_pins_the_cuda_toolkit_that_torch_pins():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for extra in "cuda12", "cuda13":
        needs = " ".join(project["optional-dependencies"][extra])
        assert "nvrtc" in needs
        assert "cuda-toolkit" not in needs and "[ctk]" not in needs


@pytest.mark.parametrize("setup", ["sys.modules['cupy'] = None", "pass"])
def test_without_cupy_or_a_gpu_the_error_says_what_to_install(setup):
    if has_gpu() and setup == "pass":
        pytest.skip("there is a GPU")
    said = run_python(f"""
        import sys
        {setup}
        import sparsetable as st

        assert not sys.modules.get("cupy")
        for device in "cuda", "cuda:1":
            try:
                st.EmbeddingTable(4, device=device)
            except (ImportError, RuntimeError) as error:
                print(error)
        assert st.SparseTable(1).set(1, 2)
        st.show_config()
    """)
    assert said.count("extra cuda12 or cuda13") == 2
    assert "cpu, and no GPU" in said
