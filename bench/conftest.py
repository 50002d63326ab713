import torch

from sase_fast._profiler.measure import machine


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cpu or cuda")
    parser.addoption("--peers", default="eager", help="all, or a list that includes eager")
    parser.addoption("--rounds", type=int, default=7)
    parser.addoption("--shrink", action="store_true", help="tiny sizes, to check that it all runs")


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["sase_fast"] = machine(torch.device(config.getoption("--device")))


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("each peer's time ÷ sase-fast's")
    for report in terminalreporter.getreports("passed"):
        ratios = ", ".join(f"{peer} {ratio:.2f}×" for peer, ratio in report.user_properties)
        terminalreporter.line(f"{report.head_line:32} {ratios}")
