"""Where the two import packages live. All other metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=find_packages(include=["objectives", "objectives.*"]) + find_packages("envs"),
    package_dir={"objectives": "objectives", "objectives_envs": "envs/objectives_envs"},
    package_data={"objectives": ["py.typed"], "objectives_envs": ["py.typed"]},
)
