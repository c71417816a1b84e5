"""Images, and the messages that carry them."""

import base64
import io

from PIL import Image

VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"


def png(colour, size=(64, 64)):
    file = io.BytesIO()
    Image.new("RGB", size, colour).save(file, "PNG")
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def about(*urls, text="What colour is this image? One word."):
    images = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in urls]
    return [{"role": "user", "content": [*images, {"type": "text", "text": text}]}]
