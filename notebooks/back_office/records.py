"""The back office's tables. Products and prices are the shop's; all other values are fictional."""

from typing import NamedTuple

import shop


class Order(NamedTuple):
    customer: str
    product: str
    quantity: int
    shipment: str | None  # None until the order has shipped


class Customer(NamedTuple):
    city: str
    phone: str
    last_order: int


class Product(NamedTuple):
    price: float
    stock: int
    supplier: str
    substitute: str


class Supplier(NamedTuple):
    city: str
    phone: str
    lead_days: int


class Shipment(NamedTuple):
    order: int
    depot: str
    kg: int


ORDERS = {
    301: Order("Alder", "kettle", 14, "S52"),
    305: Order("Birch", "monitor", 6, "S17"),
    312: Order("Cedar", "mug", 48, "S83"),
    318: Order("Elm", "tent", 9, "S36"),
    324: Order("Hazel", "blender", 13, "S71"),
    329: Order("Maple", "backpack", 22, "S28"),
    333: Order("Oak", "camera", 7, "S64"),
    340: Order("Pine", "jacket", 16, "S95"),
    346: Order("Rowan", "keyboard", 11, "S49"),
    351: Order("Willow", "watch", 8, "S12"),
    357: Order("Cedar", "headphones", 19, None),
    362: Order("Oak", "desk lamp", 27, None),
    368: Order("Alder", "jacket", 35, None),
    374: Order("Pine", "blender", 17, None),
    379: Order("Birch", "backpack", 31, "S58"),
    385: Order("Maple", "camera", 12, None),
    391: Order("Elm", "keyboard", 23, None),
    396: Order("Hazel", "earrings", 26, "S77"),
}
_CUSTOMER_CONTACTS = {
    "Alder": ("Leeds", "555-0142"),
    "Birch": ("Bristol", "555-0187"),
    "Cedar": ("Norwich", "555-0119"),
    "Elm": ("Exeter", "555-0163"),
    "Hazel": ("Dundee", "555-0131"),
    "Maple": ("Cardiff", "555-0176"),
    "Oak": ("York", "555-0108"),
    "Pine": ("Belfast", "555-0154"),
    "Rowan": ("Durham", "555-0195"),
    "Willow": ("Bath", "555-0127"),
}
CUSTOMERS = {
    name: Customer(city, phone, max(key for key, order in ORDERS.items() if order.customer == name))
    for name, (city, phone) in _CUSTOMER_CONTACTS.items()
}
_PRICES = {item: price for _, _, item, price, *_ in shop.ORDERS}
PRODUCTS = {
    name: Product(_PRICES[name], stock, supplier, substitute)
    for name, stock, supplier, substitute in [
        ("desk lamp", 63, "Flint", "monitor"),
        ("headphones", 41, "Onyx", "earrings"),
        ("kettle", 58, "Slate", "blender"),
        ("backpack", 74, "Jasper", "jacket"),
        ("running shoes", 39, "Amber", "backpack"),
        ("blender", 46, "Granite", "kettle"),
        ("earrings", 87, "Opal", "watch"),
        ("keyboard", 52, "Quartz", "headphones"),
        ("jacket", 18, "Amber", "running shoes"),
        ("monitor", 29, "Quartz", "desk lamp"),
        ("mug", 136, "Slate", "kettle"),
        ("tent", 33, "Jasper", "backpack"),
        ("camera", 4, "Onyx", "monitor"),
        ("watch", 67, "Opal", "earrings"),
    ]
}
SUPPLIERS = {
    "Amber": Supplier("Porto", "555-0111", 23),
    "Flint": Supplier("Ghent", "555-0138", 11),
    "Granite": Supplier("Turin", "555-0169", 37),
    "Jasper": Supplier("Lyon", "555-0183", 19),
    "Onyx": Supplier("Graz", "555-0124", 43),
    "Opal": Supplier("Basel", "555-0157", 26),
    "Quartz": Supplier("Brno", "555-0192", 34),
    "Slate": Supplier("Bremen", "555-0146", 17),
}
_SHIPMENT_DETAILS = {
    "S12": ("Luton", 3),
    "S17": ("Derby", 44),
    "S28": ("Swindon", 21),
    "S36": ("Carlisle", 38),
    "S49": ("Preston", 13),
    "S52": ("Reading", 24),
    "S58": ("Hull", 32),
    "S64": ("Wigan", 9),
    "S71": ("Dover", 47),
    "S77": ("Rugby", 2),
    "S83": ("Telford", 28),
    "S95": ("Crewe", 25),
}
SHIPMENTS = {
    order.shipment: Shipment(order_id, *_SHIPMENT_DETAILS[order.shipment])
    for order_id, order in ORDERS.items()
    if order.shipment
}
