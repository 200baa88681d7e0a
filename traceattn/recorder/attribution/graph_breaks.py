"""The lines at which torch.compile had to end a graph. The compiler keeps that list itself."""

import re
import sys

from traceattn.recorder.attribution.call_log import Values, is_users
from traceattn.trace.formats.recording import Place, ScriptCall

MOST_BREAKS = 20
# The first line of torch's reason is a fixed phrase. Older versions put paths and values there, which are not kept.
_PLAIN_REASON = re.compile(r"[\w .,()=`'-]{1,120}")


def graph_breaks() -> list[ScriptCall]:
    """Each at the user's innermost line, with its reason."""
    found: dict[Place, ScriptCall] = {}
    for one in getattr(sys.modules.get("torch._dynamo.utils"), "graph_break_reasons", ()):
        frames = [frame for frame in one.user_stack if is_users(frame.filename)] or one.user_stack
        if frames and frames[-1].lineno and len(found) < MOST_BREAKS:
            place = Place(frames[-1].filename, frames[-1].lineno)
            reason = str(one.reason).partition("\n")[0]
            reason = "a branch on a tensor's value" if reason.startswith("generic_jump") else reason
            values: Values = {"reason": reason} if _PLAIN_REASON.fullmatch(reason) else {}
            found.setdefault(place, ScriptCall("graph-break", "", (place,), values=values))
    return list(found.values())
