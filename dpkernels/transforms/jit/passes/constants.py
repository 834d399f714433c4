"""Reading an uploaded constant where it lies, unless the program changes or returns it."""

from dpkernels.runtime.programs.recording import UPLOAD
from dpkernels.transforms.jit.schedule import Schedule, rebuilt


def without_uploads(schedule: Schedule) -> Schedule:
    unchanged = schedule.values - schedule.returned
    uploads = [s for s in schedule.steps if s.key is UPLOAD and s.arrays[0].owner in unchanged]
    moved, dropped = {step.arrays[0].owner: step.arrays[1] for step in uploads}, set(uploads)
    return schedule.with_steps(
        [rebuilt(step, moved) for step in schedule.steps if step not in dropped]
    )
