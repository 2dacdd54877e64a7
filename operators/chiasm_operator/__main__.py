"""`python -m chiasm_operator`: looks after the VisionServices of one namespace."""

import argparse
import asyncio
import logging

from kubernetes.config import ConfigException

from chiasm_operator.api import Api
from chiasm_operator.handlers import operate


def main() -> None:
    parser = argparse.ArgumentParser("python -m chiasm_operator", description=__doc__)
    parser.add_argument("--namespace", required=True, help="The namespace to watch.")
    parser.add_argument("--health-host", default="127.0.0.1", help="Where /healthz listens.")
    parser.add_argument("--health-port", type=int, default=8080, help="Its port.")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    for talkative in ("kopf.objects", "aiohttp.access"):  # a line for each event, and each probe
        logging.getLogger(talkative).setLevel(logging.WARNING)
    try:
        api = Api(options.namespace)
    except ConfigException as error:
        parser.exit(1, f"Found neither a pod's service account nor a kubeconfig: {error}\n")
    host = f"[{options.health_host}]" if ":" in options.health_host else options.health_host
    asyncio.run(operate(api, f"http://{host}:{options.health_port}/healthz"))


if __name__ == "__main__":
    main()
