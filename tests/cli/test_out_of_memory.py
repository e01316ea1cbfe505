"""To say that memory has run out takes some."""

import weakref

from fsdpconv.cli import main


def test_the_jobs_memory_is_freed_before_the_error_is_printed(monkeypatch):
    class Job:
        pass

    jobs, said = weakref.WeakSet(), []

    def run_out(arguments):
        jobs.add(job := Job())
        job.itself = job
        raise MemoryError

    monkeypatch.setattr(main, "run_app", run_out)
    monkeypatch.setattr(main, "say", lambda message, **_: said.append((message.split(".")[0], len(jobs))))
    assert main.run(["inspect", "ckpt"]) == 1
    assert said == [("Out of memory", 0)]
