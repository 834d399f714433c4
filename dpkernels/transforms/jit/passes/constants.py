"""Reading an uploaded constant where it lies, unless the program changes or returns it."""

from dpkernels.runtime.programs.recording import UPLOAD
from dpkernels.transforms.jit.graph import Graph, rebuilt


def without_uploads(graph: Graph) -> Graph:
    unchanged = graph.values - graph.returned
    uploads = [s for s in graph.steps if s.key is UPLOAD and s.arrays[0].owner in unchanged]
    moved, dropped = {step.arrays[0].owner: step.arrays[1] for step in uploads}, set(uploads)
    return graph.with_steps([rebuilt(step, moved) for step in graph.steps if step not in dropped])
