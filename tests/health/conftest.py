import pytest
from support.watched_ranks import Job


@pytest.fixture
def job(tmp_path):
    jobs = []

    def start(size, scenario, *arguments):
        jobs.append(Job(tmp_path, size, scenario, arguments))
        return jobs[-1]

    yield start
    for process in (process for job in jobs for process in job.processes):
        process.kill()
        process.join()
    print((tmp_path / "stderr").read_text())
