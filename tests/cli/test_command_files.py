"""Array files in, and every kind of file out."""

import io
import os
import sys
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from command_support import (
    IDENTITY,
    IDENTITY_OUTPUT,
    as_printed,
    posix_only,
    random_matrices,
    refusal,
    run,
    textbook,
)

EYE = np.eye(2)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(path, **arrays):
    if path.endswith(".npz"):
        np.savez(path, **arrays)
    else:
        safetensors.numpy.save_file(arrays, path)
    return path


def save_headers(*shapes):
    """An archive that declares arrays and holds none of their data."""
    with zipfile.ZipFile("in.npz", "w") as archive:
        for name, shape in zip("qkv", shapes, strict=True):
            header = io.BytesIO()
            description = {"descr": "<f8", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(header, description)
            archive.writestr(f"{name}.npy", header.getvalue())
    return "in.npz"


@pytest.mark.parametrize("path", ["in.npz", "in.safetensors"])
class TestArrayInput:
    @pytest.mark.parametrize(
        "shapes",
        [
            [(5, 3), (5, 3), (5, 3)],
            [(4, 1, 3), (2, 6, 3), (2, 6, 2)],
            [(2, 3, 4, 8), (2, 1, 4, 8), (2, 1, 4, 5)],
        ],
    )
    def test_every_shape_of_the_library(self, path, shapes):
        q, k, v = random_matrices(*shapes)
        assert run(save(path, Q=q, k=k, V=v), "-o", "out.npy") == (0, "", "")
        np.testing.assert_allclose(np.load("out.npy"), textbook(q, k, v), rtol=0, atol=1e-14)

    @pytest.mark.parametrize("dtype", ["float16", "float32", "int64", "uint8", ">f4"])
    def test_every_type_is_widened(self, path, dtype):
        save(path, q=EYE.astype(dtype), k=EYE, v=EYE.astype(dtype))
        assert run(path) == (0, IDENTITY_OUTPUT, "")

    def test_other_arrays_are_mentioned(self, path):
        status, out, err = run(save(path, q=EYE, k=EYE, v=EYE, loss=np.ones(1)))
        assert (status, out) == (0, IDENTITY_OUTPUT) and "ignored 'loss'" in err
        assert "give --scale" in refusal(save(path, q=EYE, k=EYE, v=EYE, scale=np.ones(1)))

    @pytest.mark.parametrize(
        ("changes", "message"),
        [
            ({"v": None, "value": EYE}, "has no array named v; expected q, k and v, found"),
            ({"Q": EYE}, "holds both q and Q"),
            ({"k": np.eye(3)}, "k has dim 3; expected q's dim, 2"),
            ({"q": np.ones(2)}, "q has shape (2,); expected (tokens, dim)"),
            ({"q": np.ones((0, 2))}, "q has shape (0, 2); expected at least one number"),
            ({"k": np.array([[0, 0], [np.nan, 0]])}, "k[1, 0] is nan; expected a finite number"),
            ({"v": EYE > 0}, "v holds "),
        ],
    )
    def test_wrong_contents_are_named(self, path, changes, message):
        arrays = {"q": EYE, "k": EYE, "v": EYE} | changes
        save(path, **{name: array for name, array in arrays.items() if array is not None})
        assert f"{path}: {message}" in refusal(path)

    def test_a_missing_or_damaged_file_is_named(self, path, tmp_path):
        assert refusal(path) == f"{path}: No such file or directory"
        whole = (tmp_path / save(path, q=EYE, k=EYE, v=EYE)).read_bytes()
        for length in range(0, len(whole), 37):
            (tmp_path / path).write_bytes(whole[:length])
            assert f"{path}: cannot be read as" in refusal(path)


def test_bfloat16_is_read_or_its_package_named(monkeypatch):
    eye = EYE.astype(pytest.importorskip("ml_dtypes").bfloat16)
    assert "use .safetensors" in refusal(save("in.npz", q=eye, k=eye, v=eye))
    assert run(save("in.safetensors", q=eye, k=eye, v=eye)) == (0, IDENTITY_OUTPUT, "")
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    assert "pip install ml_dtypes" in refusal("in.safetensors")


class MakesFolderWhenUnpickled:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_nothing_is_unpickled():
    save("in.npz", q=np.array([[MakesFolderWhenUnpickled()]]), k=EYE, v=EYE)
    assert "q holds pickled objects" in refusal("in.npz")
    assert os.listdir() == ["in.npz"]


def test_declared_sizes_are_refused_before_any_data_is_read():
    assert "expected at most 268,435,456" in refusal(save_headers(*[(10**9, 10**9)] * 3))
    assert "q is cut short" in refusal(save_headers(*[(10**6, 64)] * 3))


def test_an_output_past_the_limit_is_refused():
    save("in.npz", q=np.ones((2**19, 1), np.int8), k=np.ones((1, 1)), v=np.ones((1, 1024)))
    assert "the output would hold 536,870,912 numbers" in refusal("in.npz")


def test_a_single_array_file_points_to_npz():
    assert "expected q, k and v in an .npz file" in refusal("q.npy")


def test_several_heads_print_under_comments():
    q, k, v = random_matrices(*[(1, 2, 3, 2)] * 3)
    first, second = map(as_printed, textbook(q, k, v)[0])
    expected = f"# batch 0, head 0\n{first}# batch 0, head 1\n{second}"
    assert run(save("in.npz", q=q, k=k, v=v)).out == expected


@pytest.mark.parametrize(
    ("path", "load"),
    [
        ("out.npy", np.load),
        ("OUT.NPZ", lambda path: np.load(path)["out"]),
        ("out.safetensors", lambda path: safetensors.numpy.load_file(path)["out"]),
    ],
)
def test_array_output_keeps_every_digit(path, load):
    assert run("-o", path, stdin=IDENTITY) == (0, "", "")
    np.testing.assert_allclose(load(path), textbook(EYE, EYE, EYE), rtol=0, atol=1e-15)
    assert os.listdir() == [path]


def test_text_and_csv_output(tmp_path):
    assert run("-o", "out.txt", stdin=IDENTITY) == (0, "", "")
    assert run("-o", "out.csv", "--decimals", 2, stdin=IDENTITY) == (0, "", "")
    assert (tmp_path / "out.txt").read_text() == IDENTITY_OUTPUT
    assert (tmp_path / "out.csv").read_text() == "1.00,0.00\n0.33,0.67\n"
    assert run("-o", "-", stdin=IDENTITY).out == IDENTITY_OUTPUT


@pytest.mark.parametrize(
    "alias", ["in.txt", "./in.txt", pytest.param("symbolic.txt", marks=posix_only), "hard.txt"]
)
def test_the_input_is_never_overwritten(tmp_path, alias):
    (tmp_path / "in.txt").write_text(IDENTITY)
    os.symlink("in.txt", "symbolic.txt")
    os.link("in.txt", "hard.txt")
    assert "would overwrite the input" in refusal("in.txt", "-o", alias)
    assert (tmp_path / "in.txt").read_text() == IDENTITY


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "a.txt", "--check", "a.txt"], "would overwrite the answer"),
        (["-o", "a.png", "--plot", "a.png"], "would overwrite the file of -o"),
        (["-o", "missing/a.txt"], "does not exist"),
        (["-o", "."], "names a folder"),
        (["-o", "new/"], "names a folder"),
    ],
)
def test_a_bad_destination_is_refused(options, message):
    assert message in refusal(*options, stdin=IDENTITY)
    assert os.listdir() == []


def test_a_failed_write_keeps_the_old_file_and_leaves_no_other(tmp_path, monkeypatch):
    def fill_disk(file, array):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    (tmp_path / "out.npy").write_text("old")
    monkeypatch.setattr(np, "save", fill_disk)
    assert refusal("-o", "out.npy", stdin=IDENTITY) == "out.npy: No space left on device"
    assert os.listdir() == ["out.npy"] and (tmp_path / "out.npy").read_text() == "old"


@posix_only
def test_replacing_keeps_links_and_permissions(tmp_path):
    target = tmp_path / "private.txt"
    target.touch(0o600)
    os.symlink(target, "link.txt")
    assert run("-o", "link.txt", stdin=IDENTITY).status == 0
    assert target.read_text() == IDENTITY_OUTPUT and target.stat().st_mode & 0o777 == 0o600


@posix_only
def test_a_named_pipe_is_written_to_and_not_replaced():
    os.mkfifo("pipe")
    reading = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    assert run("-o", "pipe", stdin=IDENTITY).status == 0
    assert os.read(reading, 100).decode() == IDENTITY_OUTPUT
    os.close(reading)
