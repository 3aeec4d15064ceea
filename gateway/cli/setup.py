"""`tallygate init`, `check`, `db upgrade` and `prices update`."""

from typing import Annotated

import typer

from gateway.cli.options import ConfigOption, load_settings
from gateway.cli.output import note
from gateway.errors import OperatorError

app = typer.Typer()
db = typer.Typer(no_args_is_help=True)
prices = typer.Typer(no_args_is_help=True)
app.add_typer(db, name="db", help="Look after the database.")
app.add_typer(prices, name="prices", help="Look after the price list.")


@app.command()
def init(config: ConfigOption = None) -> None:
    """Write a starter tallygate.yaml."""
    from gateway.config.settings import DEFAULT_CONFIG
    from gateway.config.starter import starter_config

    path = load_settings(config).config or DEFAULT_CONFIG
    try:
        with path.open("x") as file:
            file.write(starter_config())
    except FileExistsError:
        raise OperatorError(f"{path} already exists. Edit it, or move it away first.") from None
    note(f"Wrote {path}. Edit it, then run `tallygate check`.")


@app.command()
def check(config: ConfigOption = None) -> None:
    """Check the config and its policies, and show what it serves. No provider is called."""
    from gateway.catalog.models import Catalog
    from gateway.catalog.price_list import PriceList
    from gateway.config.endpoints import HostedEndpoint
    from gateway.config.loader import load_config
    from gateway.proxy.advice import advice
    from gateway.proxy.routing import Router

    settings = load_settings(config)
    loaded = load_config(settings.config_file)
    catalog = Catalog(loaded, PriceList(settings.prices_file))
    for name, endpoint in loaded.providers.items():
        where = endpoint.base_url if isinstance(endpoint, HostedEndpoint) else endpoint.source
        typer.echo(f"provider {name}: {where}")
    for name, route in loaded.aliases.items():
        fallback = f", then {', '.join(route.fallback)}" if route.fallback else ""
        typer.echo(f"model {name}: {', '.join(map(str, route.deployments))}{fallback}")
    policy = loaded.policies.policy
    if policy.version:
        typer.echo(
            f"policy {policy.version}: {', '.join(r.name for r in policy.rules) or 'no rules'}"
        )
    for warning in advice(loaded, catalog, Router(loaded, catalog.listed)):
        note(f"Warning: {warning}")
    source = settings.config_file or "There is no config file. The built-in configuration"
    typer.echo(f"{source} is valid.")


@db.command()
def upgrade() -> None:
    """Create the tables, or bring them up to this version."""
    import asyncio

    from gateway.database import schema
    from gateway.database.connection import Database

    async def run() -> str:
        database = Database(load_settings())
        try:
            before = await schema.upgrade(database)
        finally:
            await database.close()
        done = "was already at" if before == schema.LATEST else "is now at"
        return f"The database {database.name} {done} schema {schema.LATEST}."

    note(asyncio.run(run()))


@prices.command()
def update(
    url: Annotated[
        str | None, typer.Option("--url", metavar="URL", help="A mirror of the genai-prices list.")
    ] = None,
) -> None:
    """Fetch the newest list prices. Nothing else ever does."""
    from gateway.catalog.price_list import fetch_prices

    settings = load_settings()
    settings.make_data_dir()
    count = fetch_prices(url, settings.prices_file)
    note(f"Saved the prices of {count:,} models. A gateway uses them from its next start.")
