"""The official client against `maxagent mcp`."""

import asyncio
import os

from command import COMMAND
from judging import TPU_BASIS
from mcp import Client, StdioServerParameters

WORKLOAD = "import jax\ndef create_inputs():\n    return jax.random.normal(jax.random.key(0), (64, 256))\nworkload = lambda x: 2 * x\n"


def test_a_client_lists_the_tools_checks_a_kernel_and_follows_a_search(tmp_path):
    (file := tmp_path / "my double.py").write_text(WORKLOAD)

    async def converse():
        server = StdioServerParameters(command=str(COMMAND), args=["mcp"], cwd=tmp_path, env=dict(os.environ))
        async with Client(server) as client:

            async def call(tool, **arguments):
                return (await client.call_tool(tool, arguments)).structured_content

            names = {tool.name for tool in (await client.list_tools()).tools}
            assert names == {"migrate", "verify", "check", "evolve_start", "evolve_poll", "leaderboard"}
            checked = await call("check", workload=str(file), kernel=str(file), target="tpu-v6e")
            assert (checked["verdict"], checked["basis"]) == ("correct", TPU_BASIS)
            refused = await client.call_tool("check", {"workload": "matmul", "kernel": "absent.py"})
            assert refused.is_error and "does not exist" in refused.content[0].text

            started = await call(
                "evolve_start", workload=str(file), start_from=str(file), evaluations=1, target="tpu-v6e"
            )
            while (search := await call("evolve_poll", **started))["state"] == "running":
                await asyncio.sleep(0.2)
            assert (search["state"], search["best"]["basis"]) == ("finished", TPU_BASIS), search["log"]
            assert (await call("leaderboard"))["candidates"][0]["id"] == search["best"]["id"]

    asyncio.run(asyncio.wait_for(converse(), 300))
