"""The libraries whose ways to a lakehouse are known, or that have none.

Any other module may be the workspace's own package, which can read and write anything.
"""

import sys

_WELL_KNOWN = """
    adal aiohttp altair arrow azure babel bokeh bs4 certifi chardet cryptography dateutil delta
    deltalake dotenv duckdb faker fuzzywuzzy geopandas geopy graphframes graphviz holidays httpx
    humanize IPython ipywidgets jinja2 jmespath joblib jsonschema jwt keras lightgbm lxml
    matplotlib mlflow msal mssparkutils networkx nltk notebookutils numpy openai openpyxl pandas
    pandera pendulum PIL plotly polars prophet psutil py4j pyarrow pydantic pyspark pytest pytz
    rapidfuzz regex requests rich scipy seaborn sempy shap shapely simplejson six sklearn spacy
    sqlglot sqlparse statsmodels synapse tabulate tenacity tensorflow torch tqdm transformers
    typing_extensions tzlocal unidecode urllib3 xgboost xlrd xlsxwriter xmltodict yaml
"""
KNOWN_MODULES = frozenset([*_WELL_KNOWN.split(), *sys.stdlib_module_names])
