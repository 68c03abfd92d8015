"""Folders from torch.distributed.checkpoint."""

import dataclasses
import pickle

import pytest

from jnd import io
from tests.io.helpers import assert_same
from tests.support.reference import randn, torch

dcp = pytest.importorskip("torch.distributed.checkpoint")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
WEIGHT = randn(5, 4)


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.fixture
def folder(tmp_path):
    """As several ranks would write it: "model.fc.weight" lies in three blocks, in two files."""
    blocks = {
        "0": ((0, 0), WEIGHT[:2]),
        "1": ((2, 0), WEIGHT[2:, :1]),
        "2": ((2, 1), WEIGHT[2:, 1:]),
    }
    state = {
        "model": {"fc.weight": torch.zeros(5, 4), "half": torch.ones(2, dtype=torch.bfloat16)},
        "optimizer": {"step": torch.tensor(7), "groups": [{"lr": 0.1, "betas": (0.9, 0.99)}]},
    } | {name: torch.tensor(block) for name, (_, block) in blocks.items()}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path, thread_count=2), no_dist=True)

    def split(metadata):
        index, chunks = dcp.metadata.MetadataIndex, []
        for name, (start, _) in blocks.items():
            (chunk,) = metadata.state_dict_metadata.pop(name).chunks
            chunks.append(dataclasses.replace(chunk, offsets=torch.Size(start)))
            place = metadata.storage_data.pop(index(name, (0, 0)))
            metadata.storage_data[index("model.fc.weight", start)] = place
        metadata.state_dict_metadata["model.fc.weight"].chunks = chunks

    edit_metadata(tmp_path, split)
    return tmp_path


def test_a_folder_loads_as_it_was_saved(folder):
    theirs = {"model": {"fc.weight": torch.empty(5, 4)}}
    dcp.load(theirs, checkpoint_id=folder, no_dist=True)
    ours = io.load(folder)
    assert_same(ours["model"]["fc.weight"], theirs["model"]["fc.weight"])
    assert_same(io.load(folder, key="model.fc.weight"), WEIGHT)
    assert ours["model"]["half"].dtype == "bfloat16"
    assert ours["optimizer"]["step"].item() == 7
    assert ours["optimizer"]["groups"] == [{"lr": 0.1, "betas": (0.9, 0.99)}]
    assert list(io.inspect(folder)) == ["model.fc.weight", "model.half", "optimizer.step"]


def test_a_part_of_a_folder_is_refused(folder):
    shard = folder / "__0_0.distcp"
    for path in (shard, shard.with_name("renamed.pt")):
        path.write_bytes(shard.read_bytes())
        with pytest.raises(io.LoadError, match=r"(?i)shard.*load the folder"):
            io.load(path)
    with pytest.raises(io.LoadError, match="weights but no code"):
        io.load_model(folder)
    shard.write_bytes(shard.read_bytes()[:100])
    with pytest.raises(io.LoadError, match="cut off"):
        io.load(folder)
    edit_metadata(folder, lambda m: m.state_dict_metadata["model.fc.weight"].chunks.pop())
    with pytest.raises(io.LoadError, match="do not make up its shape"):
        io.inspect(folder)
    shard.unlink()
    with pytest.raises(io.LoadError, match=r"__0_0.distcp.*No such file"):
        io.load(folder)
    (folder / ".metadata").unlink()
    with pytest.raises(io.LoadError, match=r"hidden file \.metadata"):
        io.load(folder)
