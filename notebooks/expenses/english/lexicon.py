"""English words with an unambiguous category. The list is model-written and incomplete."""

import re
from difflib import get_close_matches

WORDS = {
    "transport": """
        taxi cab minicab uber lyft bolt rideshare ride rickshaw tuk_tuk train rail railcard tram
        metro subway tube underground bus coach shuttle ferry boat flight airfare plane airline fly
        flew baggage checked_bag fare toll congestion_charge parking parked park car_park valet
        meter petrol gas gasoline diesel fuel unleaded refuel refuelled refueled filled_up tank ev
        mileage car van rental_car car_hire car_rental hire_car scooter bike transport transit
        transfer oyster_card travelcard amtrak eurostar greyhound flixbus easyjet ryanair lufthansa
        klm delta southwest jetblue airways hertz avis sixt europcar zipcar shell bp esso chevron
        exxon enterprise alamo tgv shinkansen british_airways air_france air_canada united_airlines
        american_airlines emirates qantas wizz vueling deutsche_bahn sncf lner didi ola platform
        drove
    """,
    "meals": """
        breakfast brekkie brunch lunch dinner supper meal food snack drink eat ate catering
        refreshment restaurant cafe café canteen cafeteria diner bistro pub bar bakery deli buffet
        takeaway takeout room_service minibar groceries coffee latte cappuccino espresso americano
        flat_white tea juice smoothie water soda coke beer pint wine cocktail chocolate sandwich
        salad soup pizza burger fries chips wrap bagel croissant pastry muffin doughnut donut cake
        cookie biscuit toast egg fruit steak chicken fish pasta noodle rice curry sushi ramen taco
        burrito kebab dumpling bbq starbucks costa pret mcdonalds mcdonald kfc greggs nandos
        chipotle dunkin deliveroo doordash grubhub uber_eats panini toastie baguette mocha cheese
        pie stew bento tapas lemonade ice_cream dessert porridge yoghurt pancake
    """,
    "lodging": """
        hotel motel hostel inn lodge lodging accommodation guesthouse guest_house b&b bnb airbnb
        apartment room suite bed stay stayed overnight checked_out hilton marriott hyatt sheraton
        westin radisson ibis novotel mercure travelodge best_western crowne_plaza ramada doubletree
        hampton courtyard fairmont wyndham intercontinental sofitel kimpton ritz vrbo
    """,
    "other": """
        cable adapter adaptor charger battery batteries mouse keyboard monitor headset headphone
        webcam laptop phone sim usb hdmi wifi wi-fi internet roaming toner ink paper pen pencil
        marker notebook notepad folder binder stapler tape envelope stationery supplies stamp
        postage shipping shipment courier parcel fedex dhl ups print printing printed photocopies
        flyer poster banner business_card badge lanyard book textbook software licence license
        subscription domain hosting membership registration conference_ticket workshop_ticket
        course exam visa_fee visa_application passport insurance gift flower laundry dry_cleaning
        umbrella tool coworking meeting_room conference_room room_hire highlighter post-it
        sticky_note extension_lead memory_stick notary
    """,
}
CATEGORY_BY_WORD = {
    word.replace("_", " "): category for category, words in WORDS.items() for word in words.split()
}
LEXICON_WORD = re.compile(
    rf"\b({'|'.join(sorted(CATEGORY_BY_WORD, key=len, reverse=True))})(?:e?s)?\b"
)
# In "laksa at the hotel", the lexicon word is a location, not the purchase.
LOCATION_PREFIX = re.compile(
    r"(?!(?:i )?(?:paid|spent|had to pay) (?:for|on)\b)\w.*"
    r"\b(?:to|from|at|in|near|after|before|during|while|outside|(?:on|for) (?:the|my))\b"
)


def find_category(phrase: str, guess: bool = False) -> str | None:
    """Return the category of what `phrase` names. With `guess`, a location word also counts."""
    phrase = phrase.lower()
    if not LEXICON_WORD.search(phrase):
        phrase = re.sub(r"[a-z]{5,}", _correct_spelling, phrase)
    matches = list(LEXICON_WORD.finditer(phrase))
    if not matches or (not guess and LOCATION_PREFIX.match(phrase, endpos=matches[0].start())):
        return None
    head = matches[0]
    for match in matches[1:]:
        if match.start() == head.end() + 1:  # "hotel parking" is parking
            head = match
    return CATEGORY_BY_WORD[head[1]]


def _correct_spelling(word: re.Match[str]) -> str:
    candidates = [known for known in CATEGORY_BY_WORD if known[0] == word[0][0] and len(known) > 3]
    return next(iter(get_close_matches(word[0], candidates, 1, 0.88)), word[0])
