import asyncio

from map_sdk import connect


async def main():
    async with connect(name="ada", role="reviewer") as ada, connect(name="bob") as bob:
        ada.on_message(lambda message: f"{message.payload} looks good")
        answer = await bob.request({"role": "reviewer"}, "patch 42")
        print(answer.sender, "says:", answer.payload)


asyncio.run(main())
