"""These tests run under drycuda, through run.py. This process only forks: it must use neither CUDA nor tutti."""


def pytest_addoption(parser):
    parser.addoption("--all-sizes", action="store_true", help="train GPT-2 on every size of GPU from 4 to 10 GiB")
    parser.addoption("--all-machines", action="store_true", help="also run the long tests of several machines")


def pytest_generate_tests(metafunc):
    if "gpu_mib" in metafunc.fixturenames:
        sizes = range(4096, 10240 + 1, 256) if metafunc.config.getoption("all_sizes") else [4096, 5632, 7680]
        metafunc.parametrize("gpu_mib", sizes)
