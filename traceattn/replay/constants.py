"""The replay's constants that were fitted or measured, each with its origin. A cause has its own in its file.

"The H200 set" is 74 workloads recorded on one H200 with torch 2.11, each with and without the profiler.
"The fix set" is 13 models on an H100 and 10 on an H200, with torch 2.11, each before and after some of the fixes:
language models, vision transformers, convolutional networks, a U-Net and a diffusion transformer.
"""

from typing import NamedTuple


class Spread(NamedTuple):
    """A factor on a time, with the least and the most that were seen."""

    likeliest: float
    best: float
    worst: float


# The profiler's toll on the host. In the H200 set, ops and launches took about half as long without it.
USUAL_DISPATCH_SHARE = 0.5
LEAST_DISPATCH_SHARE = 1 / 3  # the least that is assumed, unless the true step time says otherwise
LEAST_QUIET_SHARE = 0.7  # the same for loading and long host work, which have few events unless there are stacks
FLOOR_DISPATCH_SHARE = 0.2  # the least at all: a step that is faster still had stalls of the profiler's own
PRIOR_SPREAD = 0.07  # the standard deviation of that share between workloads of the H200 set
MEASURED_PACE_SPREAD = 0.2  # where the recorder timed the host itself: what that timing varies by between runs

# How far a replay at the right pace lies from the true step, which is another run. From the H200 set.
REPLAY_ERROR = 0.03
# Of a predicted change. It widens every range, and was chosen so that they hold on the H200 set's real changes.
MODEL_ERROR = 0.1

# How much the true step differs between two processes that run one script. Device work repeated to 0.2% on H100 and
# H200, and whole device-bound steps to 0.5%. Steps that the host limits differed by about 5% on one H100 machine.
DEVICE_STEP_NOISE = 0.005
HOST_STEP_NOISE = 0.05

# Chosen, not measured: limits beyond which a fit would explain the trace by something implausible.
INPUT_HEAVY_SHARE = 0.3  # of the step; with this much loading, the loader's pace is fitted first
SLOWEST_LOADER_PACE = 4.0  # a loader may take this many times its traced time, once its stock has run out
MOST_STRETCHED_WAIT = 1.5  # a cause is given at most this many times the waiting that the replay finds for it

LAUNCH_QUEUE_SLOTS = 1000  # CUDA holds back the host at about this many queued launches, as seen on H100 and H200

# The host's cost of a fused SDPA call, in mean intervals between the trace's other launches. Measured on flash,
# cuDNN and efficient calls in ViT and GPT steps of the H200 set: 2.2 to 3.8 forward, 3.2 to 4.4 backward.
FUSED_HOST_COST = {"forward": 2.7, "backward": 4.0}
# Unfused attention leaves its output and its gradients transposed. A fused kernel writes them as the model wants them,
# so the copy after the forward call goes, and that after the backward call (a stack) took 22 to 23% as long.
LAYOUT_COPY_SHARE = {"forward": 0.0, "backward": 0.25}


# For traces that cannot say: the medians of the H200 set.
FALLBACK_LATENCY_NS = 8_000  # from a launch onto an idle device to the kernel's start
FALLBACK_GAP_NS = 1_000  # between two queued kernels
BINDING_NS = 20_000  # work that starts this soon after another stream's has ended was waiting for it
