"""Sets of tools as (name, description, schema), built anew on each call."""


def tool(name, description, /, **fields):
    properties = {key: {"type": "string", "description": text} for key, text in fields.items()}
    schema = {"type": "object", "properties": properties, "required": list(fields)[:1]}
    return name, description, schema


def coding_tools():
    path = "A path relative to the root of the repository."
    return [
        tool("read_file", "Read a text file, with line numbers.", path=path, lines="Like 10-80."),
        tool(
            "edit_file",
            "Replace one exact passage of a file. Fails unless the passage occurs just once.",
            path=path,
            old="The passage as it stands, white space included.",
            new="What takes its place.",
        ),
        tool("search", "Search the repository.", pattern="A regular expression.", folder=path),
        tool(
            "run_shell",
            "Run a command in a sandbox and return its output and exit status.",
            command="The command line.",
            timeout="Seconds to wait before it is stopped.",
        ),
        tool("list_folder", "List a folder, leaving out ignored files.", path=path, depth="1-3."),
        tool("run_tests", "Run tests and report failures.", target=path, match="Part of a name."),
    ]


def shop_tools():
    order = "The order number, as printed on the receipt."
    return [
        tool("find_order", "Look up an order and its items.", order=order, email="The buyer's."),
        tool("track_parcel", "Ask the courier where a parcel is.", order=order, parcel="Its code."),
        tool(
            "issue_refund",
            "Refund all or part of an order to the card that paid for it.",
            order=order,
            amount="In euros, with two decimals.",
            reason="One sentence, which the customer will see.",
        ),
        tool("check_stock", "Say which branches hold an item.", item="Its name.", size="If any."),
        tool("escalate", "Hand the chat to a person.", summary="The story so far.", team="Which."),
    ]


def warehouse_tools():
    table = "The name of a table, without its schema."
    return [
        tool("run_query", "Run read-only SQL on the warehouse.", sql="One SELECT.", limit="Rows."),
        tool("describe_table", "List the columns of a table.", table=table, column="Only this."),
        tool("sample_rows", "Fetch a few rows at random.", table=table, count="Up to fifty."),
        tool("draw_chart", "Plot the last result.", kind="Line, bar or area.", title="A caption."),
    ]
