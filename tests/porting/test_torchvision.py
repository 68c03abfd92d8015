"""torchvision's ops and detectors. `make test-vision` runs these in an environment of its own."""

import jax
import numpy as np
import pytest

import jnd
import jnd.nn.functional as F
from jnd import porting
from tests.io.programs.saving import Call, assert_same_outputs, reopen, run
from tests.support.reference import assert_close, randn, same_as_torch, torch

pytestmark = pytest.mark.slow
torchvision = pytest.importorskip("torchvision", reason="`make test-vision` has torchvision")


def random_boxes(count, seed=0):
    corners = randn(count, 2, seed=seed) * 8 + 6
    return np.concatenate([corners, corners + abs(randn(count, 2, seed=seed + 1)) * 12], 1)


@pytest.mark.parametrize("threshold", [0, 0.3, 0.7])
def test_nms(threshold):
    boxes, scores = random_boxes(500), randn(500).round(2)
    boxes[:5, 2:] = boxes[:5, :2]
    expected = torchvision.ops.nms(torch.tensor(boxes), torch.tensor(scores), threshold)
    assert_close(jnd.image.nms(boxes, scores, threshold), expected)


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("ratio", [-1, 1, 3])
def test_roi_align(ratio, aligned):
    boxes = np.concatenate([random_boxes(30), np.float32([[3, 3, 3, 3], [-400, -900, 700, 500]])])
    rois = np.insert(boxes, 0, np.arange(32) % 2, axis=1)
    same_as_torch(
        lambda x, *args: jnd.image.roi_align(x, rois, *args),
        lambda x, *args: torchvision.ops.roi_align(x, torch.tensor(rois), *args),
        *(randn(2, 3, 9, 12), (3, 2), 0.6, ratio, aligned),
    )


@pytest.mark.parametrize("masked", [False, True])
def test_deform_conv2d(masked):
    args = randn(2, 6, 7, 8), randn(2, 36, 4, 6) * 2, randn(4, 3, 3, 2), randn(4)
    window = (2, 1), (1, 0), (1, 2)
    mask = randn(2, 18, 4, 6) if masked else None
    same_as_torch(F.deform_conv2d, torchvision.ops.deform_conv2d, *args, *window, mask)
    function = Call(lambda *xs: torchvision.ops.deform_conv2d(*xs[:4], *window, *xs[4:]))
    tensors = [torch.tensor(x) for x in (*args, mask) if x is not None]
    assert_same_outputs(run(reopen(function, tensors, "export"), *tensors), function(*tensors))


SMALL = {"min_size": 128, "max_size": 192}
DETECTORS = {
    "ssdlite320_mobilenet_v3_large": {"detections_per_img": 20},
    "retinanet_resnet50_fpn": SMALL | {"score_thresh": 0.0, "detections_per_img": 20},
    "fasterrcnn_mobilenet_v3_large_fpn": SMALL | {"box_detections_per_img": 20},
    "maskrcnn_resnet50_fpn": SMALL | {"box_detections_per_img": 4, "rpn_post_nms_top_n_test": 50},
}


def detector(name):
    torch.manual_seed(0)
    module = torchvision.models.get_model(
        name, weights_backbone=None, num_classes=4, **DETECTORS[name]
    )
    for part in module.modules():  # With real statistics, the scores do not all tie.
        if isinstance(part, torch.nn.BatchNorm2d):
            part.momentum = 1.0
    with torch.no_grad():
        features = module.backbone.train()(torch.randn(4, 3, 320, 320))
        if name.startswith("ssd"):
            module.head.train()(list(features.values()))
    # At other scales, torch's scripted and eager code can round a resized side differently.
    return module.eval(), [torch.rand(3, 64, 90), torch.rand(3, 160, 128)]


def assert_same_detections(ours, theirs):
    for found, expected in zip(ours, theirs, strict=True):
        assert len(expected["scores"].unique()) > 3
        assert list(found) == list(expected)
        for key, values in expected.items():
            assert_close(found[key], values, 5e-3, key)


@pytest.mark.parametrize("name", DETECTORS)
def test_scripted_detectors(name):
    module, images = detector(name)
    model = reopen(module, [], "script")
    with torch.no_grad():
        assert_same_detections(model([x.numpy() for x in images])[1], module(images))


@pytest.mark.filterwarnings("ignore:porting.from_torch")
def test_a_live_detector():
    module, images = detector("fasterrcnn_mobilenet_v3_large_fpn")
    model = porting.from_torch(module, images)
    with torch.no_grad():
        assert_same_detections(model([x.numpy() for x in images]), module(images))
    with pytest.raises(ValueError, match="depends on the values"):
        jax.jit(model)([x.numpy() for x in images])
