"""Jobs that Foldline and DuckDB both do: for each the data, the pipeline, and DuckDB's queries.

In pipelines and queries, `$data` stands for the archive's folder.
"""

from dataclasses import dataclass, replace

from breadth.data import Archive

PARQUET = "read_parquet('$data/events/*')"


@dataclass(frozen=True)
class Job:
    archive: Archive
    # In events.
    large: int
    # What follows the source `events` in the pipeline file.
    rules: str
    # DuckDB's query for each table that both write.
    tables: dict[str, str]
    # The largest share of DuckDB's time that Foldline should take.
    target: float = 1.0
    payload: str = "*"
    # Statements that DuckDB runs first.
    setup: str = ""
    small: int = 50_000


def once(columns: str, source: str = PARQUET) -> str:
    """One delivery of each event. DuckDB is spared looking for gaps, forks and repeated ids.

    DISTINCT ON is no faster, and is slower for wide rows. A window takes up to twice as long.
    """
    return f"(SELECT DISTINCT aggregate_id, version, {columns} FROM {source})"


METERS = Archive(
    "meter",
    10,
    "if(draw(i, 0, 20) = 0, 'Tampered', 'Read')",
    "draw(i, 1, 5000) AS watt_hours, 210 + draw(i, 2, 40) AS volts, pick(i, 3, ['day', 'night', 'peak']) AS tariff",
)

METER_RULES = """
[aggregates.meter]
from = ["events"]
state = { watt_hours = "bigint default 0", peak = "bigint default 0", alarms = "bigint default 0", tariff = "text" }
events.Tampered.set.alarms = "state.alarms + 1"

[aggregates.meter.events.Read]
fields = { watt_hours = "bigint", volts = "bigint", tariff = "text" }
set.watt_hours = "state.watt_hours + payload.watt_hours"
set.peak = "greatest(state.peak, payload.volts)"
set.tariff = "payload.tariff"
"""


def meters(archive: Archive, large: int, source: str = PARQUET, payload: str = "*") -> Job:
    query = f"""
        SELECT aggregate_id, max(version) AS version,
            CAST(coalesce(sum(watt_hours) FILTER (reading), 0) AS BIGINT) AS watt_hours,
            coalesce(max(volts) FILTER (reading), 0) AS peak, count(*) FILTER (NOT reading) AS alarms,
            arg_max(tariff, version) FILTER (reading) AS tariff
        FROM {once("event_type = 'Read' AS reading, watt_hours, volts, tariff", source)} GROUP BY aggregate_id"""
    return Job(archive, large, METER_RULES, {"meter": query}, payload=payload)


def as_json(payload: str) -> str:
    return f"CAST(to_json({payload}) AS TEXT) AS payload"


METERS_JSON = replace(
    METERS,
    format="json",
    payload="""{'watt_hours': draw(i, 1, 5000), 'volts': 210 + draw(i, 2, 40),
        'tariff': pick(i, 3, ['day', 'night', 'peak'])} AS payload""",
)
READ_JSON = """(SELECT *, unnest(payload) FROM read_json('$data/events/*', format = 'newline_delimited', columns = {
    aggregate_id: 'TEXT', version: 'BIGINT', event_type: 'TEXT',
    payload: 'STRUCT(watt_hours BIGINT, volts BIGINT, tariff TEXT)'}))"""
READ_CSV = """read_csv('$data/events/*', auto_detect = false, header = true, columns = {
    event_id: 'TEXT', aggregate_id: 'TEXT', version: 'BIGINT', event_type: 'TEXT', occurred_at: 'TIMESTAMP',
    watt_hours: 'BIGINT', volts: 'BIGINT', tariff: 'TEXT'})"""


def wide() -> Job:
    """Sixty fields in a struct, all of them folded."""
    counters, gauges, labels = ([f"{kind}_{n}" for n in range(20)] for kind in ("counter", "gauge", "label"))
    values = {name: f"draw(i, {n}, 1000)" for n, name in enumerate(counters + gauges)}
    values |= {name: f"pick(i, {40 + n}, ['idle', 'running', 'braking', 'fault'])" for n, name in enumerate(labels)}
    payload = ", ".join(f"'{name}': {value}" for name, value in values.items())
    # For each: its type, its type in the state, its rule, and DuckDB's aggregate.
    folds = {name: ("bigint", "bigint default 0", "state.@ + payload.@", "CAST(sum(@) AS BIGINT)") for name in counters}
    folds |= {name: ("bigint", "bigint default 0", "greatest(state.@, payload.@)", "max(@)") for name in gauges}
    folds |= {name: ("text", "text", "payload.@", "arg_max(@, version)") for name in labels}
    rules = '\n[aggregates.turbine]\nfrom = ["events"]\n' + "".join(
        f'state.@ = "{state}"\nevents.Sampled.fields.@ = "{kind}"\nevents.Sampled.set.@ = "{rule}"\n'.replace("@", name)
        for name, (kind, state, rule, _) in folds.items()
    )
    columns = ", ".join(f"{fold[3]} AS @".replace("@", name) for name, fold in folds.items())
    query = f"SELECT aggregate_id, max(version) AS version, {columns} FROM {once('payload.*')} GROUP BY aggregate_id"
    archive = Archive("turbine", 10, "'Sampled'", f"{{{payload}}} AS payload")
    return Job(archive, 800_000, rules, {"turbine": query}, payload="payload", small=10_000)


NESTED = Job(
    Archive(
        "shipment",
        5,
        "'Loaded'",
        as_json("""{'route': {'carrier': 'c' || draw(i, 0, 50), 'stop': {'city': 'city ' || draw(i, 1, 900), 'dock': 4}},
            'pallets': list_transform(range(1 + draw(i, 2, 4)), lambda p: {
                'cold': draw(i, 10 + p, 4) = 0,
                'boxes': list_transform(range(1 + draw(i, 20 + p, 3)), lambda b: {
                    'grams': draw(i, 30 + p * 4 + b, 9000), 'count': 1 + draw(i, 60 + p * 4 + b, 9)})})}"""),
    ),
    1_000_000,
    """
[aggregates.shipment]
from = ["events"]
state = { city = "text", grams = "bigint default 0", cold = "bigint default 0" }

[aggregates.shipment.events.Loaded]
fields.route = "struct(carrier text, stop struct(city text, dock int))"
fields.pallets = "struct(cold boolean, boxes struct(grams bigint, count bigint)[])[]"
set.city = "payload.route.stop.city"
set.cold = "state.cold + cardinality(list_filter(payload.pallets, p -> p.cold))"
set.grams = '''state.grams
    + list_sum(list_transform(payload.pallets, p -> list_sum(list_transform(p.boxes, b -> b.grams * b.count))))'''
""",
    {
        "shipment": f"""
        SELECT aggregate_id, max(version) AS version, arg_max(city, version) AS city,
            CAST(sum(grams) AS BIGINT) AS grams, CAST(sum(cold) AS BIGINT) AS cold
        FROM {once("city, grams, cold", "loads")} GROUP BY aggregate_id"""
    },
    payload="payload",
    setup=f"""
        CREATE VIEW loads AS SELECT aggregate_id, version, fields.route.stop.city,
            len(list_filter(fields.pallets, lambda p: p.cold)) AS cold,
            list_sum(list_transform(fields.pallets,
                lambda p: list_sum(list_transform(p.boxes, lambda b: b.grams * b.count)))) AS grams
        FROM (SELECT *, json_transform(payload, '{{"route": {{"stop": {{"city": "TEXT"}}}},
            "pallets": [{{"cold": "BOOLEAN", "boxes": [{{"grams": "BIGINT", "count": "BIGINT"}}]}}]}}') AS fields
            FROM {PARQUET})""",
    small=20_000,
)

SENTENCES = """[
    'The printer on the third floor has stopped again, and nobody can find the manual. ',
    'I would like a Refund for the second month, since the service was down. ',
    'It says "connection reset" whenever I open C:\\Reports.' || chr(10),
    'Könnten Sie das bitte bis Freitag prüfen? ', 'Thank you for the quick answer, that has worked. ',
    'We have tried turning it off and on, with the same result as before. ', 'ログインできません。',
    'Please see the attached log, which covers the whole of last night. ']"""

TEXT = Job(
    Archive(
        "ticket",
        5,
        "'Commented'",
        as_json(f"""{{'author': ' Agent.' || draw(i, 0, 5000) || '@Example.com', 'body': array_to_string(list_transform(
            range(4 + draw(i, 1, 16)), lambda n: pick(i, 10 + n, {SENTENCES}) || draw(i, 40 + n, 1000)), ' ')}}"""),
    ),
    400_000,
    """
[aggregates.ticket]
from = ["events"]
state = { author = "text", latest = "text", characters = "bigint default 0", refunds = "bigint default 0" }

[aggregates.ticket.events.Commented]
fields = { author = "text", body = "text" }
set.author = "lower(trim(payload.author))"
set.latest = "payload.body"
set.characters = "state.characters + length(payload.body)"
set.refunds = "state.refunds + CASE WHEN lower(payload.body) LIKE '%refund%' THEN 1 ELSE 0 END"
""",
    {
        "ticket": f"""
        SELECT aggregate_id, max(version) AS version, lower(trim(arg_max(author, version))) AS author,
            arg_max(body, version) AS latest, CAST(sum(length(body)) AS BIGINT) AS characters,
            count(*) FILTER (body ILIKE '%refund%') AS refunds
        FROM {once('''unnest(json_transform(payload, '{"author": "TEXT", "body": "TEXT"}'))''')} GROUP BY aggregate_id"""
    },
    payload="payload",
    small=10_000,
)

DECIMAL = Job(
    Archive(
        "ledger",
        20,
        "'Posted'",
        """money(draw(i, 0, 2000000) - 900000) AS amount,
        CAST((500000 + draw(i, 1, 1000000)) * 0.000001 AS DECIMAL(9, 6)) AS rate""",
    ),
    8_000_000,
    """
[aggregates.ledger]
from = ["events"]
state = { booked = "decimal(18,2) default 0", converted = "decimal(18,2) default 0", fees = "decimal(18,4) default 0" }

[aggregates.ledger.events.Posted]
fields = { amount = "decimal(18,2)", rate = "decimal(9,6)" }
set.booked = "state.booked + payload.amount"
set.converted = "state.converted + round(payload.amount * payload.rate, 2)"
set.fees = "state.fees + round(abs(payload.amount) * 0.0035, 4)"
""",
    {
        "ledger": f"""
        SELECT aggregate_id, max(version) AS version, CAST(sum(amount) AS DECIMAL(18, 2)) AS booked,
            CAST(sum(round(amount * rate, 2)) AS DECIMAL(18, 2)) AS converted,
            CAST(sum(round(abs(amount) * 0.0035, 4)) AS DECIMAL(18, 4)) AS fees
        FROM {once("amount, rate")} GROUP BY aggregate_id"""
    },
)

# A charge that the balance does not cover is declined, so no sum gives the balance.
STATEFUL = Job(
    Archive("card", 20, "if(draw(i, 0, 3) = 0, 'ToppedUp', 'Charged')", "1 + draw(i, 1, 5000) AS cents"),
    8_000_000,
    """
[aggregates.card]
from = ["events"]
state = { balance = "bigint default 0", declined = "bigint default 0" }
events.ToppedUp = { fields = { cents = "bigint" }, set.balance = "state.balance + payload.cents" }

[aggregates.card.events.Charged]
fields = { cents = "bigint" }
set.balance = "CASE WHEN payload.cents <= state.balance THEN state.balance - payload.cents ELSE state.balance END"
set.declined = "CASE WHEN payload.cents <= state.balance THEN state.declined ELSE state.declined + 1 END"
""",
    {
        # Lists of integers are DuckDB's fastest, so a change and its version share one, as do the two results.
        "card": f"""
        SELECT aggregate_id, version, state & 4294967295 AS balance, state >> 32 AS declined FROM (
            SELECT aggregate_id, max(version) AS version, list_reduce(
                list_transform(list_sort(list_distinct(list(
                    (version << 32) + 2147483648 + if(event_type = 'Charged', -cents, cents)
                ))), lambda packed: (packed & 4294967295) - 2147483648),
                lambda state, change: state + if((state & 4294967295) + change >= 0, change, 4294967296),
                CAST(0 AS BIGINT)) AS state
            FROM {PARQUET} GROUP BY aggregate_id)"""
    },
)

RIDES = Archive(
    "ride",
    2,
    "if(version = 1, 'Priced', 'Adjusted')",
    """draw(a, 0, size // 8 + 1) AS rider, draw(a, 1, size // 100 + 1) AS driver, draw(a, 2, 300) AS zone,
    300 + draw(i, 3, 9000) AS cents""",
    references={
        "riders": "SELECT i AS rider, 'Rider ' || i AS name, draw(i, 5, 40) AS plan FROM range({size} // 8 + 1) AS t(i)",
        "drivers": "SELECT i AS driver, 'fleet ' || draw(i, 6, 200) AS fleet FROM range({size} // 100 + 1) AS t(i)",
    },
)

RIDE_RULES = """
[aggregates.ride]
from = ["events"]
state = { rider = "bigint", driver = "bigint", zone = "bigint", cents = "bigint default 0" }
events.Adjusted = { fields = { cents = "bigint" }, set.cents = "state.cents + payload.cents" }

[aggregates.ride.events.Priced]
fields = { rider = "bigint", driver = "bigint", zone = "bigint", cents = "bigint" }
set = { rider = "payload.rider", driver = "payload.driver", zone = "payload.zone", cents = "payload.cents" }
"""

RIDE_REFERENCES = """
[tables]
riders = { url = "$data/riders.parquet", columns = { rider = "bigint", name = "text", plan = "bigint" } }
drivers = { url = "$data/drivers.parquet", columns = { driver = "bigint", fleet = "text" } }
"""

RIDE_SETUP = f"""
    CREATE VIEW ride AS SELECT aggregate_id, max(version) AS version, max(rider) FILTER (priced) AS rider,
        max(driver) FILTER (priced) AS driver, max(zone) FILTER (priced) AS zone, CAST(sum(cents) AS BIGINT) AS cents
    FROM {once("event_type = 'Priced' AS priced, rider, driver, zone, cents")} GROUP BY aggregate_id;
    CREATE VIEW riders AS FROM '$data/riders.parquet';
    CREATE VIEW drivers AS FROM '$data/drivers.parquet'"""


def rides(views: str | dict[str, str], target: float, references: str = "") -> Job:
    """Only the views are written. A single one is named `result`."""
    tables = {"result": views} if isinstance(views, str) else views
    declared = "".join(f"{name} = '''{view}'''\n" for name, view in tables.items())
    return Job(RIDES, 4_000_000, f"{RIDE_RULES}{references}\n[views]\n{declared}", tables, target, setup=RIDE_SETUP)


# Of every 10,000 parcels, the carrier's manifest lacks one and has another's weight wrong.
RECONCILE = Job(
    Archive(
        "parcel",
        1,
        "'Weighed'",
        "draw(i, 0, 30000) AS grams",
        references={
            "manifest": """
            SELECT DISTINCT aggregate_id, grams + if(hash(aggregate_id) % 10000 = 1, 50, 0) AS grams
            FROM events WHERE hash(aggregate_id) % 10000 <> 0
            UNION ALL SELECT 'unknown-' || i, i FROM range(3) AS t(i)"""
        },
    ),
    10_000_000,
    """
[aggregates.parcel]
from = ["events"]
state = { grams = "bigint" }
events.Weighed = { fields = { grams = "bigint" }, set.grams = "payload.grams" }

[tables.manifest]
url = "$data/manifest.parquet"
columns = { aggregate_id = "text", grams = "bigint" }

[reconcile.weights]
expected = "SELECT aggregate_id, grams FROM manifest"
actual = "SELECT aggregate_id, grams FROM parcel"
key = ["aggregate_id"]
""",
    {
        "foldline_breaks": f"""
        SELECT aggregate_id AS key,
            CASE WHEN a.grams IS NULL THEN 'missing' WHEN e.grams IS NULL THEN 'unexpected' ELSE 'mismatch' END AS kind,
            CAST(e.grams AS TEXT) AS expected, CAST(a.grams AS TEXT) AS actual
        FROM '$data/manifest.parquet' AS e FULL JOIN (
            SELECT aggregate_id, arg_max(grams, version) AS grams FROM {PARQUET} GROUP BY aggregate_id
        ) AS a USING (aggregate_id) WHERE e.grams IS DISTINCT FROM a.grams"""
    },
    target=3.0,
)

JOBS = {
    "parquet": meters(METERS, 6_000_000),
    "json": meters(METERS_JSON, 3_000_000, READ_JSON, "payload"),
    "csv": meters(replace(METERS, format="csv"), 4_000_000, READ_CSV),
    "wide": wide(),
    "nested": NESTED,
    "text": TEXT,
    "decimal": DECIMAL,
    "stateful": STATEFUL,
    "join": rides(
        """SELECT aggregate_id, name, plan, fleet, cents
        FROM ride JOIN riders ON ride.rider = riders.rider LEFT JOIN drivers ON ride.driver = drivers.driver""",
        3.0,
        RIDE_REFERENCES,
    ),
    "top-k": rides(
        """SELECT driver, aggregate_id, cents FROM ride
        QUALIFY row_number() OVER (PARTITION BY driver ORDER BY cents DESC, aggregate_id) <= 3""",
        3.0,
    ),
    "distinct": rides("SELECT DISTINCT rider, zone FROM ride", 3.0),
    "count-distinct": rides("SELECT zone, count(DISTINCT rider) AS riders FROM ride GROUP BY zone", 3.0),
    "groups": rides(
        """SELECT rider, count(*) AS rides, CAST(sum(cents) AS BIGINT) AS cents, max(cents) AS dearest
        FROM ride GROUP BY rider""",
        1.0,
    ),
    "reconcile": RECONCILE,
}

# DuckDB has no reader for Avro without an extension. Its answer comes from the same events in Parquet.
AVRO = replace(meters(replace(METERS, format="avro"), 500_000), small=20_000)

ROWS = meters(replace(METERS, name="single", length=1), 0)

VIEWS = {
    name: JOBS[case].tables["result"] for name, case in {"joined": "join", "top": "top-k", "sums": "groups"}.items()
}
CHANGE = replace(rides(VIEWS, 1.0, RIDE_REFERENCES), large=2_000_000)
