"""Jobs that are larger than their GPUs, at full size."""

import importlib
import resource

import pytest
import torch

import drycuda
from counting import open_device
from fitting import train_on
from large_jobs import LARGE_JOBS
from machine import peak_resident_bytes


def test_llama_1b_trains_on_one_small_gpu_that_is_predicted_to_be_mostly_busy():
    assert train_on("llama_1b", 1, 12, "rtx4090").busy >= 0.6


def test_adapters_on_llama_8b_train_on_one_small_gpu():
    assert train_on("lora_8b", 1, 12, "rtx4090").busy >= 0.7


def test_adapters_on_llama_8b_need_no_host_on_two_small_gpus():
    assert train_on("lora_8b", 2, 12, "rtx4090").pinned_bytes == 0


def test_one_volume_passes_little_but_its_halos_between_eight_gpus():
    outcome = train_on("one_volume", 8, 24, "rtx4090")
    assert 0 < outcome.peer_bytes <= 10e9
    assert outcome.pinned_bytes == 0


def test_one_long_sequence_trains_on_eight_gpus():
    assert train_on("long_context", 8, 80, "h100", steps=2).busy >= 0.6


def peak_in_dry_run(name):
    open_device("tutti")
    job = LARGE_JOBS[name]("tutti")
    for index in range(2):
        job.step(*job.batch(index)).item()
    return max(device["peak_bytes"] for device in importlib.import_module("tutti").stats()["devices"])


def predicted_without_gpus(name, kind, gpus):
    def step():
        job = LARGE_JOBS[name]("tutti")
        job.step(*job.batch(0))

    (fit,) = importlib.import_module("tutti").plan(step, assume=kind, gpus=gpus)
    return fit["peak_bytes"], peak_resident_bytes()


def test_plan_predicts_the_peak_of_llama_8b_in_little_memory():
    predicted, resident = drycuda.call(predicted_without_gpus, "llama_8b", "h100", 8, CUDA_VISIBLE_DEVICES="")
    assert predicted == pytest.approx(drycuda.call(peak_in_dry_run, "llama_8b", DRYCUDA_GPUS=8), rel=0.1)
    assert resident < 2 * 2**30


def load_and_train(layers):
    """By how much the host's memory grew at its peak."""
    open_device("tutti")
    torch.ones(1).to("tutti").sum().item()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # As `from_pretrained` does: each tensor is read, sent and dropped.
    weights = [torch.ones(8192, 8192, dtype=torch.bfloat16).to("tutti") for _ in range(layers)]
    grown = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    x = torch.ones(8, 8192, dtype=torch.bfloat16).to("tutti")
    for weight in weights:
        x = x @ weight
    x.sum().item()
    return grown, [device["peak_bytes"] for device in importlib.import_module("tutti").stats()["devices"]]


def test_a_checkpoint_larger_than_any_gpu_goes_to_its_shards_as_it_is_read():
    layers, layer_bytes = 80, 2 * 8192 * 8192
    grown, peaks = drycuda.call(load_and_train, layers, DRYCUDA_GPUS=4, DRYCUDA_MEMORY="4G")
    assert grown < layers * layer_bytes / 3
    assert layers * layer_bytes / 5 < min(peaks) <= max(peaks) < layers * layer_bytes / 3
