"""A Temporal workflow that spreads 1,000 handler calls over every `handler worker` on a task queue.

temporal server start-dev
handler worker --temporal localhost:7233 --task-queue handlers --handlers examples/temporal/handlers
python examples/temporal/fan_out.py
"""

import argparse
import asyncio
import json
import uuid
from datetime import timedelta

from temporalio import workflow
from temporalio.client import Client
from temporalio.worker import Worker

# Temporal limits how many activities one workflow may have pending.
IN_FLIGHT = 200


@workflow.defn
class FanOut:
    @workflow.run
    async def run(self, count: int, task_queue: str) -> list[dict[str, int]]:
        room = asyncio.Semaphore(IN_FLIGHT)

        async def call(number: int) -> dict[str, int]:
            async with room:
                output: dict[str, int] = await workflow.execute_activity(
                    "run_handler",
                    {"handler": "collatz", "input": {"number": number}},
                    task_queue=task_queue,
                    start_to_close_timeout=timedelta(seconds=30),
                    # A dead worker's activities are retried after this long.
                    heartbeat_timeout=timedelta(seconds=5),
                )
                return output

        return await asyncio.gather(*(call(number) for number in range(1, count + 1)))


async def main() -> None:
    parser = argparse.ArgumentParser(description="Prints the result of each call, one to a line.")
    parser.add_argument("--temporal", default="localhost:7233")
    parser.add_argument("--task-queue", default="handlers")
    parser.add_argument("--count", type=int, default=1000)
    args = parser.parse_args()

    client = await Client.connect(args.temporal)
    name = f"fan-out-{uuid.uuid4()}"
    # This process runs the workflow's own code, on a queue of its own. The handlers run elsewhere.
    async with Worker(client, task_queue=name, workflows=[FanOut]):
        results = await client.execute_workflow(
            FanOut.run, args=[args.count, args.task_queue], id=name, task_queue=name
        )
    for result in results:
        print(json.dumps(result))


if __name__ == "__main__":
    asyncio.run(main())
