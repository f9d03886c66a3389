"""Reads the index of a pod in a Kubernetes Indexed Job, which may be part of a JobSet.

No variable gives the number of pods, and they may be independent of each other, so the size must come from the user.
"""

from collections.abc import Mapping

from netpick.launch.env_method import read_optional_number
from netpick.launch.spec import LauncherInfo, build_pod_info


def read_info(environ: Mapping[str, str]) -> LauncherInfo | None:
    index = read_optional_number(environ, "JOB_COMPLETION_INDEX")
    if index is None:
        return None
    from netpick.host import pod  # slow to import

    job_name, domain = pod.get_indexed_job_name(environ), pod.read_domain()
    if not job_name or not domain:  # without a subdomain, pod 0 has no DNS name
        return None
    return build_pod_info("Indexed Job", 0, index, f"{job_name}-0.{domain}")
