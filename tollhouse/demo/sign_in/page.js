// Passes the sign-in request on, with the subject that was chosen.

for (const button of document.querySelectorAll("button")) {
  button.onclick = () => {
    const query = new URLSearchParams(location.search);
    query.set("subject", button.value);
    location.assign(`choose?${query}`);
  };
}
