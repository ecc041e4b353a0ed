import os
import tempfile


def pytest_configure(config):
    """Workers inherit one cache folder, in which they also share what they compile."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="sharkrun-tests-")
        os.environ["OMP_WAIT_POLICY"] = "passive"  # torch would spin on the other workers' cores.
        config.add_cleanup(folder.cleanup)
        os.environ["SHARKRUN_CACHE"] = os.environ["SHARKRUN_TESTS_SHARED"] = folder.name
