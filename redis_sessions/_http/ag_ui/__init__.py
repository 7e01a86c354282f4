"""AG-UI, as a translation of runs. Only `--ag-ui` imports it, as it needs the extra `ag-ui`."""
