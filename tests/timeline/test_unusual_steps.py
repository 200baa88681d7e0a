from contextlib import contextmanager

import pytest
from paper import BACKWARD_THREAD, FLASH_BACKWARD, GEMM, POINTWISE, Paper, codes

TRAINING_MS = 1.0


class Loop:
    """Each kernel starts 5 µs after its launch, and the next is launched 5 µs after its end."""

    def __init__(self):
        self.paper, self.at = Paper(), 0

    def kernel(self, name, span_us, **options):
        self.paper.launch(name, self.at + 2, self.at + 7, span_us - 10, **options)
        self.at += span_us

    def call(self, name):
        self.paper.call(name, self.at, 1)
        self.at += 2

    def forward(self):
        self.paper.sdpa(self.at, self.at + 9, 90)
        self.at += 100
        self.kernel(GEMM, 200)

    def backward(self, node="MmBackward0", *, with_ops=True):
        if with_ops:
            self.paper.node(node, self.at, 600, sequence=self.at)
        self.kernel(GEMM if with_ops else FLASH_BACKWARD, 600, thread=BACKWARD_THREAD)

    def optimizer(self, name="AdamW", span_us=100):
        self.paper.range(f"Optimizer.step#{name}.step", self.at, span_us)
        self.kernel(POINTWISE, span_us)

    def train(self, node="MmBackward0"):
        self.forward()
        self.backward(node)
        self.optimizer()

    def tune_triton(self):
        for _ in range(2):
            for _ in range(15):
                self.kernel(POINTWISE, 20)
                self.call("cudaEventRecord")
                self.kernel("_attn_fwd", 100)
                self.call("cudaEventRecord")
            self.call("cudaDeviceSynchronize")

    def tune_cudnn(self):
        began = self.at
        for candidate in range(3):
            self.kernel(f"sm90_xmma_fprop_{candidate}", 500)
            self.call("cudaEventSynchronize")
        self.paper.op("aten::cudnn_convolution", began, self.at - began)

    def tune_inductor(self):
        self.paper.range("CachingAutotuner.benchmark_all_configs (dynamo_timed)", self.at, 100)
        self.kernel("triton_red_fused_sum_0", 100)

    @contextmanager
    def marker(self):
        began = self.at
        yield
        self.paper.step(began, self.at - began)

    def steps(self, *steps):
        """Each step is the names of what it does."""
        for step in steps:
            with self.marker():
                self.run(step)
        return self.paper.figures()

    def run(self, names):
        for name in names.split():
            getattr(self, name)()
        return self.paper


def left_out(figures):
    return next((one["text"] for one in figures["findings"] if one["code"] == "left-out-steps"), None)


def assert_is_training(figures, steps):
    assert figures["steps"] == steps
    assert figures["step_ms"]["traced"] == pytest.approx(TRAINING_MS, rel=0.01)
    assert figures["attention"]["forward_ms"] == pytest.approx(0.09)
    assert sum(figures["budget_ms"].values()) == pytest.approx(figures["step_ms"]["traced"])


@pytest.mark.parametrize("position", range(4))
@pytest.mark.parametrize(
    ("odd_step", "named"),
    [
        ("tune_triton train", "1 step with autotuning"),
        ("tune_cudnn train", "1 step with autotuning"),
        ("tune_inductor train", "1 step with autotuning"),
        ("forward", "1 step with no backward pass"),
        ("train forward forward", "1 step with an evaluation"),
    ],
)
def test_a_step_of_another_kind_is_named_and_left_out_wherever_it_lies(odd_step, named, position):
    steps = ["train"] * 3
    steps.insert(position, odd_step)
    figures = Loop().steps(*steps)
    assert_is_training(figures, 3)
    assert named in left_out(figures)
    assert "uneven-steps" not in codes(figures)


@pytest.mark.parametrize("odd_step", ["forward", "tune_triton train"])
def test_training_is_reported_even_where_most_steps_are_of_another_kind(odd_step):
    figures = Loop().steps(odd_step, "train", odd_step, odd_step)
    assert_is_training(figures, 1)
    assert "3 steps with" in left_out(figures)


def test_without_ops_the_backward_pass_is_known_by_its_kernels():
    loop = Loop()
    for trains in (True, True, False):
        with loop.marker():
            loop.forward()
            if trains:
                loop.backward(with_ops=False)
                loop.kernel(POINTWISE, 100)
    assert_is_training(loop.paper.figures(), 2)


@pytest.mark.parametrize(
    "steps",
    [
        ["forward"] * 4,
        ["forward backward", "forward backward", "forward backward", "train"],
        ["forward", "backward optimizer"] * 2,
        ["train", "train", "forward backward forward backward train", "train"],
    ],
    ids=["inference", "accumulation", "a marker for each pass", "more micro-batches"],
)
def test_steps_that_are_all_part_of_the_work_are_kept(steps):
    figures = Loop().steps(*steps)
    assert (figures["steps"], left_out(figures)) == (4, None)


def test_a_graphs_replays_are_not_taken_for_validation():
    loop = Loop()
    with loop.marker():
        loop.train()
    with loop.marker():
        loop.paper.call("cudaGraphLaunch", loop.at, 2).work(GEMM, loop.at + 5, 990)
        loop.at += 1000
    assert loop.paper.figures()["steps"] == 2


def test_tuning_in_every_step_is_a_doubt_in_training_and_none_in_a_benchmark():
    assert "autotuning" in codes(Loop().steps(*["tune_triton train"] * 2))
    assert "autotuning" not in codes(Loop().steps(*["tune_triton"] * 2))


def test_a_marker_around_several_optimizer_steps_is_that_many_steps():
    figures = Loop().steps("train train train", "train train")
    assert_is_training(figures, 5)
    assert (figures["steps_from"], "inferred-steps" in codes(figures)) == ("optimizer", True)


@pytest.mark.parametrize("is_marked", [True, False])
@pytest.mark.parametrize(
    ("epoch", "steps"),
    [
        ("train train train forward forward", 3),
        ("train train forward forward train train", 3),
        ("train train tune_triton train train", 3),
        ("train train train forward backward", 3),
    ],
)
def test_an_epoch_gives_its_usual_training_step_with_a_marker_or_without(epoch, steps, is_marked):
    assert_is_training(Loop().steps(epoch) if is_marked else Loop().run(epoch).figures(), steps)


def test_two_optimizers_after_one_backward_pass_are_one_step():
    assert Loop().steps(*["train optimizer"] * 2)["steps"] == 2
    assert Loop().steps("train optimizer train optimizer train optimizer")["steps"] == 3


def test_two_models_that_are_trained_in_turn_are_one_step():
    loop = Loop()
    with loop.marker():
        loop.train("ConvolutionBackward0")
        loop.train("MmBackward0")
    assert (loop.paper.figures()["steps"], loop.paper.figures()["steps_from"]) == (1, "markers")


def test_an_optimizer_that_steps_inside_the_backward_pass_makes_no_steps():
    loop = Loop()
    with loop.marker():
        loop.forward()
        for _ in range(3):
            loop.paper.node("torch::autograd::AccumulateGrad", loop.at, 100, sequence=loop.at)
            loop.paper.span("user_annotation", "Optimizer.step#SGD.step", loop.at + 1, 50, BACKWARD_THREAD)
            loop.kernel(POINTWISE, 100, thread=BACKWARD_THREAD)
    assert loop.paper.figures()["steps"] == 1
