"""Sequences in which the tools are reordered, respelled or changed."""

from tests.lint_corpus.case import scenario
from tests.lint_corpus.client import interleave
from tests.lint_corpus.prose import CODING, FINANCE, LEGAL, NATURE, SUPPORT
from tests.lint_corpus.toolboxes import coding_tools, shop_tools, tool, warehouse_tools


def going_on(c, topic, toolsets):
    """A conversation with one request for each set of tools."""
    count = len(toolsets)
    prompt, turns = c.prompt(topic), c.loop(count) if topic is CODING else c.dialogue(topic, count)
    return [c.turn(prompt, *pair) for pair in zip(turns, toolsets, strict=True)]


def picked(tools, *order):
    return [tools[index] for index in order]


def backwards(mapping):
    return dict(reversed(mapping.items()))


def with_schema(tools, index, change):
    name, description, schema = tools[index]
    return [*tools[:index], (name, description, change(schema)), *tools[index + 1 :]]


def with_fields(tools, index, change):
    return with_schema(tools, index, lambda s: s | {"properties": change(s["properties"])})


@scenario("tool-order", chat="gpt-4o", messages="claude-sonnet-4-5")
def tools_come_out_of_a_set(c):
    orders = [(0, 1, 2, 3, 4, 5), (4, 2, 0, 5, 1, 3), (2, 5, 3, 0, 4, 1), (5, 0, 4, 1, 3, 2)]
    return going_on(c, CODING, [picked(coding_tools(), *order) for order in orders]), "tools[0]"


@scenario("tool-order", responses="gpt-5", messages="claude-haiku-4-5")
def last_two_tools_swap_after_a_reconnect(c):
    sets = [shop_tools(), shop_tools(), picked(shop_tools(), 0, 1, 2, 4, 3)]
    return going_on(c, SUPPORT, sets), "tools[3]"


@scenario("tool-order", chat="gpt-5.6-sol", responses="gpt-4.1")
def tools_ranked_by_relevance_to_each_question(c):
    prompt, orders = c.prompt(FINANCE), [(0, 1, 2, 3), (0, 3, 1, 2), (0, 2, 3, 1)]
    return [c.ask(prompt, FINANCE, picked(warehouse_tools(), *o)) for o in orders], "tools[1]"


@scenario("tool-order", chat="gpt-4.1", responses="gpt-4o")
def one_replica_sorts_its_tools_amid_other_traffic(c):
    sets = [shop_tools(), shop_tools(), sorted(shop_tools())]
    return interleave(going_on(c, SUPPORT, sets), c.talk(LEGAL, 3)), "tools[0]"


@scenario("key-order", chat="gpt-4o", messages="claude-opus-5")
def properties_come_out_of_a_hash_map(c):
    sets = [coding_tools(), coding_tools(), with_fields(coding_tools(), 1, backwards)]
    return going_on(c, CODING, sets), "tools[1]"


@scenario("key-order", responses="gpt-5", messages="claude-sonnet-4-5")
def a_serialiser_sorts_the_keys_of_every_schema(c):
    prompt = c.prompt(SUPPORT)
    resorted = [(name, text, dict(sorted(schema.items()))) for name, text, schema in shop_tools()]
    return [c.ask(prompt, SUPPORT, tools) for tools in (shop_tools(), resorted)], "tools[0]"


@scenario("key-order", chat="gpt-5", responses="gpt-5.6-sol")
def keys_swap_deep_inside_one_property(c):
    flipped = with_fields(warehouse_tools(), 2, lambda f: f | {"count": backwards(f["count"])})
    return going_on(c, FINANCE, [warehouse_tools(), warehouse_tools(), flipped]), "tools[2]"


@scenario("key-order", responses="gpt-4.1")
def last_schema_is_reversed_amid_other_traffic(c):
    broken = going_on(c, SUPPORT, [shop_tools(), with_schema(shop_tools(), 4, backwards)])
    return interleave(c.talk(NATURE, 3), broken), "tools[4]"


@scenario("tools-changed", responses="gpt-5", messages="claude-sonnet-4-5")
def a_tool_server_connects_in_mid_task(c):
    more = [*coding_tools(), tool("open_ticket", "File a bug report.", title="One line.")]
    return going_on(c, CODING, [coding_tools(), coding_tools(), more, more]), "tools[6]"


@scenario("tools-changed", chat="gpt-4.1", messages="claude-opus-4-6")
def planning_mode_takes_the_editor_away(c):
    sets = [coding_tools(), coding_tools(), picked(coding_tools(), 0, 2, 3, 4, 5)]
    return going_on(c, CODING, sets), "tools[1]"


@scenario("tools-changed", chat="gpt-4o", responses="gpt-5.6-sol")
def a_tool_gains_a_parameter(c):
    wider = with_fields(shop_tools(), 2, lambda f: f | {"as_voucher": {"type": "boolean"}})
    return going_on(c, SUPPORT, [shop_tools(), shop_tools(), wider, wider]), "tools[2]"


@scenario("tools-changed", chat="gpt-5")
def the_last_tool_is_withdrawn(c):
    return going_on(c, SUPPORT, [shop_tools(), shop_tools(), shop_tools()[:4]]), "tools[4]"


@scenario("tools-changed", responses="gpt-4o")
def a_retriever_picks_other_tools_for_each_turn(c):
    sets = [picked(warehouse_tools(), 0, index) for index in (1, 2, 3)]
    return going_on(c, FINANCE, sets), "tools[1]"


@scenario("tools-changed", chat="gpt-4o", messages="claude-opus-5")
def a_tool_is_put_first_amid_other_traffic(c):
    more = [tool("export_csv", "Save the last result.", name="The file's."), *warehouse_tools()]
    broken = going_on(c, FINANCE, [warehouse_tools(), warehouse_tools(), more])
    return interleave(broken, c.talk(SUPPORT, 3, shop_tools())), "tools[0]"
