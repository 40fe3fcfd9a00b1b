"""What a chat model is asked, to time guessed tokens. The first two answers copy most of their request."""

PASSAGE = (
    "The old lighthouse stood at the end of a narow spit of sand, where the river met the sea. Every evening the "
    "keeper climbed the hundred and twelve steps to the lantern room, trimed the wick, and polished the great lens "
    "until it shone. In winter the storms threw spray over the galery, and the whole tower seemed to hum. He wrote "
    "the weather in a green book, with the names of the ships that passed, and he never missed a night in thirty "
    "years. When the lamp was at last replaced by an electric one, he stayed on in the cotage below, and people say "
    "that he still looked up each evening to make sure that the light had come on."
)
CODE = """def summarize(orders):
    totals = {}
    for order in orders:
        customer = order["customer"]
        if customer not in totals:
            totals[customer] = {"count": 0, "amount": 0.0}
        totals[customer]["count"] += 1
        totals[customer]["amount"] += order["price"] * order["quantity"]
    ranked = sorted(totals.items(), key=lambda item: item[1]["amount"], reverse=True)
    for customer, figures in ranked:
        print(f"{customer}: {figures['count']} orders, {figures['amount']:.2f} in all")
    return ranked"""
REQUESTS = {
    "spelling": f"Correct the spelling in this passage, and write it out again:\n\n{PASSAGE}",
    "code": f"Rename the variable totals to sums in this code, and write it out again:\n\n```python\n{CODE}\n```",
    "free text": "Tell me about the history of the bicycle.",
}
