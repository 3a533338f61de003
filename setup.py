"""Build the package from `settings.ini`."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
parser = ConfigParser()
parser.read(ROOT / "settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]
oldest, newest = (int(settings[key].split(".")[1]) for key in ("min_python", "max_python"))

setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    keywords=settings["keywords"].split(),
    author=settings["author"],
    license=settings["license"],
    classifiers=[
        "Operating System :: OS Independent",
        "Typing :: Typed",
        *(f"Programming Language :: Python :: 3.{minor}" for minor in range(oldest, newest + 1)),
    ],
    packages=find_packages(include=[settings["lib_name"], settings["lib_name"] + ".*"]),
    package_data={settings["lib_name"]: ["py.typed"]},
    install_requires=settings["requirements"].split(),
    extras_require={extra: settings[f"{extra}_requirements"].split() for extra in ("dev", "frameworks")},
    entry_points={
        "console_scripts": settings["console_scripts"].split(),
        "nbdev": ["winloaders=winloaders._modidx:d"],
    },
)
