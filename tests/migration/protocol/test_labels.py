"""Pairing JAX's results with PyTorch's."""

from maxagent.migration.protocol.labels import ResultLabel, names_in_pytorch


def test_entries_under_keys_that_name_a_device_are_paired_within_their_container():
    twins = {
        "attribute cache[(8, CpuDevice(id=0))]": "attribute cache[(8, device(type='cpu'))]",
        "attribute cache['same']": "attribute cache['same']",
        "attribute cache[(4, CpuDevice(id=0))]": "attribute cache[(4, device(type='cpu'))]",
        "attribute masks['cpu:0']": "attribute masks['cpu']",
    }
    labels = [ResultLabel(text, "attribute") for text in (*twins, "attribute other[0]")]
    names = names_in_pytorch([*labels, ResultLabel("output[1]", "output")], ["output[0]", *sorted(twins.values())])
    assert {label.text: name for label, name in names.items()} == twins
