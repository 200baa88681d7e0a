"""What a maintainer needs beside the figures."""

import zipfile

import pytest
from paper import GEMM, simulate

import traceattn

VERSIONS = {
    "python": "3.12.3", "torch": "2.11.0+cu128", "cuda": "12.8", "cudnn": "9.19.0", "driver": "580.95.05",
    "flash-attn": "2.8.3", "triton": "3.6.0", "transformers": "5.17.0", "accelerate": "1.12.0", "lightning": "2.6.1",
    "trl": "0.27.0", "traceattn": "0.2.0", "os": "Linux 6.8.0 x86_64",
    "cpu": "Intel(R) Xeon(R) CPU E5-2698 v4 @ 2.20GHz",
}  # fmt: skip


def recorded(precision):
    loaders = [{"kind": "loader", "values": {"num_workers": workers}} for workers in (4, 4, 0)]
    recording = {"version": 1, "versions": VERSIONS, "settings": {"matmul_precision": precision}, "calls": loaders}
    paper = simulate([("attention", 20, 100), ("matmul", 20, 300)], traceattn=recording, record_shapes=1)
    return paper.load(step_ms=0.42)


@pytest.mark.parametrize("precisions", [["high"], ["highest", "high"]], ids=["report", "comparison"])
def test_the_markdown_and_the_archive_have_versions_settings_and_kernels(precisions, tmp_path, no_html):
    reports = list(map(recorded, precisions))
    result = reports[0] if len(reports) == 1 else traceattn.compare(*reports)
    with zipfile.ZipFile(traceattn.share(*reports, output=tmp_path)) as archive:
        shared = archive.read("report.md").decode().partition("All the text in this archive")[0]
    for markdown in (result.render("markdown"), shared):
        markdown = markdown.replace("&#8203;", "")
        assert [name for name, version in VERSIONS.items() if f"| {name} | {version} |" not in markdown] == []
        assert f"| matmul_precision | {' | '.join(precisions)} |" in markdown
        assert "| loader: num_workers | 4, 0 |" in markdown
        assert markdown.count(f"| {GEMM} | matmul | 1 | 0.30 ms |") == len(reports)
        whole_name = "flash_fwd_kernel&lt;Flash_fwd_kernel_traits&lt;64, 128, 128, 4&gt;&gt;</code> |"
        assert markdown.count(whole_name) == len(reports)
