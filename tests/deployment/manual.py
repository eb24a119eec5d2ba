"""The blocks of the deployment page."""

import re
from pathlib import Path

import yaml

PAGE = Path(__file__).parents[2] / "docs" / "deployment.md"
KEY = "open-sesame"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}


def block(language):
    [text] = re.findall(rf"```{language}\n(.*?)```", PAGE.read_text(), re.DOTALL)
    return text


def container():
    return yaml.safe_load(block("yaml"))["containers"][0]
