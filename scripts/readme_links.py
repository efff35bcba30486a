"""A MkDocs hook that validates the links from README.md into docs/, as a page outside the nav."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel


def on_files(files: Files, config: MkDocsConfig) -> None:
    readme = Path(config.docs_dir).with_name("README.md").read_text()
    links = "".join(f"- [{to}]({to})\n" for to in re.findall(r"\]\(docs/([^)]+)\)", readme))
    files.append(
        File.generated(
            config, "readme-links.md", content=links, inclusion=InclusionLevel.NOT_IN_NAV
        )
    )
