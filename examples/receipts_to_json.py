"""Reads receipts into JSON with the `openai` package. The schema guarantees the shape.

python examples/receipts_to_json.py http://127.0.0.1:8000/v1 receipt.jpg ...
"""

import base64
import os
import sys
from pathlib import Path

import openai
from pydantic import BaseModel, Field


class Receipt(BaseModel):
    shop: str = Field(max_length=40)
    total: str = Field(pattern=r"^[0-9]{1,6}\.[0-9]{2}$")


def main(base_url: str, *paths: str) -> None:
    client = openai.OpenAI(base_url=base_url, api_key=os.environ.get("CHIASM_API_KEY", "none"))
    model = client.models.list().data[0].id
    for path in paths:
        url = "data:image/*;base64," + base64.b64encode(Path(path).read_bytes()).decode()
        reply = client.chat.completions.parse(
            model=model,
            messages=[
                {
                    "role": "user",
                    "content": [
                        {"type": "image_url", "image_url": {"url": url}},
                        {"type": "text", "text": "Give the shop's name and the total as JSON."},
                    ],
                }
            ],
            response_format=Receipt,
            temperature=0,
        )
        if receipt := reply.choices[0].message.parsed:
            print(receipt.model_dump_json())


if __name__ == "__main__":
    main(*sys.argv[1:])
