"""The few-shot examples of the expense study. An integer is the number of a case in dev.jsonl."""

# The category of each item that the parser finds in the case.
REACT_CATEGORIES: dict[int, list[str]] = {
    21: [],
    25: ["transport", "other", "meals", "lodging"],
    48: ["other"],
    4: ["lodging", "meals"],
}
ONE_CALL_CASES = [4, 20, 22, 21, 29, 47, 11, 25]
# The description, price, count and kind of each purchase in the case.
PURCHASES: dict[int, list[tuple[str, float, int, str]]] = {
    4: [("hotel", 134, 1, "hotel"), ("dinner", 22, 1, "food")],
    20: [("flight", 1190, 1, "transport"), ("dinner", 26, 1, "food")],
    22: [("ethernet cable", 7.99, 3, "office"), ("latte", 3.4, 1, "food")],
    21: [],
    29: [("train ticket", 31.7, 1, "transport"), ("tea and a flapjack", 4.3, 1, "food")],
    47: [("ibis", 87, 1, "hotel"), ("taxi", 24, 1, "transport")],
    11: [("extension lead", 19, 1, "office"), ("box of pens", 6, 1, "office")],
    43: [("Crowne Plaza", 152, 1, "hotel"), ("Lyft", 18.6, 1, "transport")],
    48: [("print shop", 73.5, 1, "office")],
    5: [("cab", 21, 1, "transport"), ("cable", 13, 1, "office")],
    25: [
        ("Uber", 16.45, 1, "transport"),
        ("prepaid SIM", 25, 1, "office"),
        ("banh mi", 9.95, 1, "food"),
        ("Mercure", 143, 1, "hotel"),
    ],
}
KINDS = [
    ("lanyards", "product"),
    ("easyjet", "transport"),
    ("bibimbap with our intern", "food"),
    ("mercure", "hotel"),
    ("renewed my professional membership", "service"),
    ("travel plug adaptor", "product"),
    ("nandos", "food"),
    ("charged the company ev on the motorway", "transport"),
    ("crowne plaza", "hotel"),
    ("dhl shipment to the depot", "service"),
    ("chowder", "food"),
]
TRANSLATIONS = [
    ("Vorgestern Zug 31,70 und Kaffee 4", "The day before yesterday train 31.70 and coffee 4"),
    ("El martes pagué veinte de gasolina", "On Tuesday I paid twenty for petrol"),
]
DATE_PHRASES = [
    ("Cab on Boxing Day, 18", "26 December"),
    ("元旦那天加班, 午饭30", "1 January"),
    ("lunch 12 on the ninth", "on the 9th"),
    ("bought a christmas card, 3", "no date"),
]
