"""Sentence banks, and seeded prose of any length drawn from them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Topic:
    opening: str
    things: tuple
    places: tuple
    sentences: tuple
    questions: tuple


def _topic(opening, things, places, sentences, questions):
    def lines(text):
        return tuple(line.strip() for line in text.strip().splitlines())

    lists = tuple(things.split(", ")), tuple(places.split(", "))
    return Topic(opening, *lists, lines(sentences), lines(questions))


SUPPORT = _topic(
    "You are the support assistant of an outdoor equipment shop. Be brief, warm and exact.",
    "tent, rain jacket, stove, sleeping bag, head torch, backpack, water filter, climbing rope",
    "the returns desk, the warehouse, the repair shop, the billing team, the courier, a branch",
    """
    A {a} may be sent back within {n} days, provided that it is clean and has its labels.
    If the {a} arrived damaged, ask for a photograph before you involve {b}.
    Never promise a delivery date for a {a} until {b} has confirmed it in writing.
    Refunds above {n} euros need a second look from {b}, which usually takes a working day.
    The warranty on a {a} covers seams, zips and buckles, but not ordinary wear.
    When a customer is upset about a {a}, apologise once and then say what happens next.
    Members get {n} points for each {a} that they bring to {b} for recycling.
    Do not ask for card numbers; {b} can find the payment from the order alone.
    A {a} bought in a sale can be exchanged, though the difference in price is not returned.
    Parcels that {b} has held for {n} hours are treated as lost and sent again at our cost.
    """,
    """
    My {a} came {n} days late and the box was wet. What can you do?
    Can I swap the {a} for a larger one through {b}?
    I was charged {n} euros twice for one {a}.
    Is a torn {a} still under warranty after {n} weeks?
    Nobody at {b} answers about my {a}. Where is it?
    """,
)
CODING = _topic(
    "You are a coding agent working in a large repository. Read before you edit.",
    "parser, scheduler, retry loop, migration, session store, rate limiter, exporter, router",
    "src/core, src/api, tests/unit, scripts/release, lib/storage, services/worker",
    """
    The {a} lives under {b}, and nothing outside that folder may import its private names.
    Run the tests of {b} after any change to the {a}, and quote the first failure in full.
    Keep functions in the {a} under {n} lines, unless splitting them would hide the logic.
    Errors raised by the {a} are wrapped once, at the boundary of {b}, and never swallowed.
    Prefer a small patch to the {a} over a rewrite, and leave unrelated formatting alone.
    A timeout of {n} seconds guards the {a}; raising it is rarely the right repair.
    Generated files in {b} are rebuilt by `make generate`, so do not edit them by hand.
    Before deleting anything from the {a}, search {b} for callers that reach it by name.
    The {a} holds a lock while it writes, which is why {b} must not call it from a callback.
    Log at most {n} characters of any payload that passes through the {a}.
    """,
    """
    Why does the {a} in {b} fail after {n} iterations?
    Add a test for the {a} that covers {n} concurrent callers.
    Move the {a} out of {b} without changing its behaviour.
    The {a} leaks about {n} handles an hour. Find the cause.
    Explain how {b} sets up the {a}, then simplify it.
    """,
)
LEGAL = _topic(
    "Review commercial contracts for an in-house legal team, and cite the clause each time.",
    "indemnity, licence, service credit, audit right, notice, guarantee, deposit, exclusivity",
    "the Supplier, the Customer, the Landlord, the Guarantor, the Processor, either party",
    """
    Any {a} given by {b} survives termination of this agreement for {n} months.
    Nothing in the {a} limits the liability of {b} for fraud or for personal injury.
    Within {n} business days of a written request, {b} shall produce evidence of the {a}.
    The {a} may not be assigned by {b} without consent, which shall not be unreasonably withheld.
    Where the {a} conflicts with a schedule, the body of the agreement prevails.
    Interest accrues daily on sums that {b} owes under the {a}, from day {n} onwards.
    A waiver of the {a} binds {b} only if it is signed and names the breach concerned.
    Disputes over the {a} go first to mediation, and after {n} days to the courts.
    Save as set out in the {a}, {b} makes no representation, whether express or implied.
    """,
    """
    Does the {a} still bind {b} after {n} months?
    Summarise what {b} owes under the {a}.
    Is a cap of {n} thousand on the {a} usual?
    Redraft the {a} so that it favours {b} less.
    """,
)
TRIAGE = _topic(
    "Classify each incident report as outage, degradation, security or noise. Give one word.",
    "disk alarm, login failure, slow query, expired certificate, packet loss, crash loop",
    "the edge network, the primary database, staging, the build farm, the office, the mail relay",
    """
    Treat a {a} in {b} as an outage when it has lasted longer than {n} minutes.
    One {a} with no complaint from a customer is noise, however loud its wording.
    Reports that mention both a {a} and an unknown account belong under security.
    During planned work on {b}, a {a} is expected and should not page anybody.
    More than {n} repeats of a {a} in an hour count as degradation at the least.
    Ignore the severity chosen by the reporter, since {b} marks every {a} as urgent.
    If {b} recovered unaided in {n} seconds, the {a} is still recorded, but as noise.
    Where two labels fit a {a} in {b}, choose the one that wakes a person sooner.
    """,
    """
    Seeing a {a} on {b} for the past {n} minutes.
    Monitor fired {n} times overnight: {a}, source is {b}.
    Users of {b} report a {a}, about {n} of them so far.
    Cleared by itself after {n} seconds: {a} near {b}.
    """,
)
NATURE = _topic(
    "Answer visitors' questions from the field guide of a coastal reserve, and from nothing else.",
    "curlew, otter, grey seal, marsh orchid, sand lizard, barn owl, natterjack toad, samphire",
    "the salt marsh, the northern dunes, the old harbour, the reed beds, the shingle spit",
    """
    In a mild spring the {a} appears around {b} some {n} days earlier than it does inland.
    Wardens counted {n} sites for the {a} last year, most of them within sight of {b}.
    When the tide draws back from {b}, patient walkers are often rewarded with the {a}.
    Old parish records suggest that the {a} was once so common that nobody remarked on it.
    Storms reshaped {b} twice in living memory, and each time the {a} was slow to return.
    Dogs must be kept on a lead for {n} metres either side of {b}, for the sake of the {a}.
    Seen against a low sun, the {a} is easily mistaken for something far more ordinary.
    Grazing keeps {b} open, and without it the {a} would be gone within {n} seasons.
    """,
    """
    When is the best time to see the {a} at {b}?
    We have {n} minutes. Could we find the {a}?
    Why did the {a} leave {b}?
    Is {b} suitable for a school group of {n} looking for the {a}?
    """,
)
FINANCE = _topic(
    "As an analyst's assistant, turn questions about company accounts into careful SQL.",
    "gross margin, churn, deferred revenue, payroll, inventory, bad debt, cash flow, rebate",
    "fact_orders, dim_customer, ledger_lines, fx_rates, monthly_close, stock_moves",
    """
    Figures for {a} come from {b}, where amounts are whole cents and never negative.
    Join {b} on its surrogate key when computing {a}, because natural keys are reused.
    Rows reach {b} up to {n} hours late, so yesterday's {a} is always provisional.
    Exclude test accounts from {a}; they are flagged in {b} and number about {n}.
    Quarterly {a} follows the fiscal calendar, whose year begins in February.
    Limit exploratory queries on {b} to {n} rows, and select columns by name.
    Convert {a} at the closing rate of the month, not the rate on the day of the sale.
    Restated {a} replaces the original in {b}, and the audit table keeps both versions.
    """,
    """
    Show {a} by region for the last {n} weeks.
    Why does {a} in {b} disagree with the board pack by {n} thousand?
    List the top {n} customers by {a}.
    Which columns of {b} feed {a}?
    """,
)


def _fill(rng, topic, templates):
    a, b, n = rng.choice(topic.things), rng.choice(topic.places), 2 + int(rng.random() * 95)
    return rng.choice(templates).format(a=a, b=b, n=n)


def question(rng, topic):
    return _fill(rng, topic, topic.questions)


def prose(rng, topic, tokens):
    """Paragraphs of at least `tokens` tokens, at four characters each."""
    parts, length = [], 0
    while length <= tokens * 4 + 2:
        parts.append(_fill(rng, topic, topic.sentences) + ("\n\n" if len(parts) % 5 == 4 else " "))
        length += len(parts[-1])
    return "".join(parts).strip()
