"""`tutti run` starts a script as `python` does, which is the oracle here."""

import signal

import pytest

from tutti._cli import main

pytestmark = pytest.mark.own_pool

TUTTI_RUN = ["-m", "tutti", "run"]


DESCRIBE = """
    import atexit, pickle, sys

    class Mine:
        pass

    def describe():
        print(sys.argv, sys.path, sorted(globals()), __name__, __file__, __package__, __spec__ and __spec__.name)
        print(type(pickle.loads(pickle.dumps(Mine()))))

    atexit.register(describe)
    sys.exit(7)
"""


@pytest.mark.parametrize("target", [["job/__main__.py"], ["-m", "job"], ["job"]], ids=" ".join)
def test_arguments_globals_and_status_are_the_scripts_own(python, target):
    arguments = [*target, "-m", "--help", "--", "a b", "", "-h"]
    expected = python(*arguments, **{"job/__main__": DESCRIBE})
    assert expected[0] == 7
    assert python(*TUTTI_RUN, *arguments) == expected


def test_a_traceback_has_no_frame_of_ours(python):
    source = """
        import torch

        def build():
            try:
                torch.zeros(-1, device="cpu")
            except RuntimeError as error:
                torch.nn.Linear(1, 1).to(torch.int8)

        build()
    """
    expected = python("train.py", train=source)
    assert "During handling" in expected[2]
    assert python(*TUTTI_RUN, "train.py") == expected


@pytest.mark.parametrize(
    ("source", "status"),
    [("raise KeyboardInterrupt", -signal.SIGINT), ("x = (", 1)],
)
def test_other_endings_are_pythons(python, source, status):
    expected = python("train.py", train=source)
    assert expected[0] == status
    assert python(*TUTTI_RUN, "train.py") == expected


def test_a_missing_script_is_named(python, tmp_path):
    message = f"tutti: can't open file '{tmp_path}/absent.py': No such file or directory\n"
    assert python(*TUTTI_RUN, "absent.py") == (2, "", message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "required: COMMAND"), (["run"], "name a script"), (["run", "--fast", "a.py"], "unrecognized arguments")],
)
def test_bad_command_lines_are_explained(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


def test_workers_see_cuda_as_the_script_does(python):
    source = """
        import torch
        from torch.utils.data import DataLoader

        assert torch.cuda.is_available()  # a spawned worker runs this too

        class Squares:
            def __len__(self):
                return 4

            def __getitem__(self, i):
                return torch.tensor(i * i), torch.cuda.device_count()

        if __name__ == "__main__":
            total = torch.zeros(2, device="cuda")
            assert torch.cuda.device_count() == 3
            for method in ("fork", "spawn", "forkserver"):
                loader = DataLoader(Squares(), 2, num_workers=1, multiprocessing_context=method, pin_memory=True)
                for x, counts in loader:
                    total += x.cuda(non_blocking=True) * counts.cuda()
            print(total.tolist())
    """
    status, output, errors = python(*TUTTI_RUN, "train.py", train=source)
    assert (status, output) == (0, "[36.0, 90.0]\n"), errors


@pytest.mark.parametrize(("device", "is_warned"), [("cpu", True), ("cuda", False)])
def test_a_script_that_runs_nothing_on_tutti_is_told_so(python, device, is_warned):
    script = f"import torch; print(torch.ones(2, device='{device}').sum().item())"
    status, output, errors = python(*TUTTI_RUN, "job.py", job=script)
    assert (status, output, errors.count("ran nothing on tutti")) == (0, "2.0\n", is_warned)
