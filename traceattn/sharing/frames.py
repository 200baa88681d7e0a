"""The Python frames that a report rests on. The rest are most of a trace with stacks, and tell of the code."""

import re

import numpy as np

from traceattn.attention.linear import LINEAR_FRAME
from traceattn.budget.culprits import find_culprits
from traceattn.explain.study import Study
from traceattn.kineto.events import Kind, Rows
from traceattn.timeline.host_names import LOADER_FRAME
from traceattn.timeline.stacks import MODULE_PREFIX, Owner, read_frame

# The last tells which frames were open before the profile began.
_ALWAYS = rf"^{re.escape(MODULE_PREFIX)}|{LOADER_FRAME}|{LINEAR_FRAME}|^torch/.*profiler\.py\(\d+\): _?start_trace$"


def needed_frames(study: Study) -> Rows:
    timeline, host = study.timeline, study.host
    events, frames, skew_ns = timeline.events, timeline.frames, timeline.clock_skew_ns
    if not len(frames):
        return frames.row
    rows = [frames.named(_ALWAYS).row]
    places = [timeline.ops.start, timeline.calls.start, timeline.work.place]
    if timeline.has_launches:
        rows.append(host.sync_frames())
    stretches = (
        (host.stalls.start_ns, host.stalls.end_ns),
        (study.idle.start_ns + skew_ns, study.idle.end_ns + skew_ns),
    )
    for start_ns, end_ns in stretches:
        culprits = find_culprits(timeline, host.threads, start_ns, end_ns)
        rows += [culprits.function, culprits.caller, culprits.innermost_frame]
        places.append(culprits.place)
    # A place has its source line from the innermost frame of each owner.
    owner = events.map_names(frames.row, lambda name: read_frame(name)[0])
    rows += [
        frames.take(owner == one).row_at(np.concatenate(places)) for one in (Owner.USER, Owner.LIBRARY, Owner.TORCH)
    ]
    found = np.unique(np.concatenate(rows)).astype(np.int64)
    return found[(found >= 0) & (events.kind[found] == Kind.FRAME)]
