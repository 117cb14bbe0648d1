"""The Lightning callbacks of a run: its directory, checkpoints, signals, progress and report.

Hooks annotate `pl_module` with the class that a run passes (`PlanningModule`, or `AgentModule` for
callbacks that also serve `lzapp validate`), so that mypy checks their attribute accesses. That is
narrower than Lightning's signature, so those modules disable mypy's `override` check.
"""
